"""What a plan makes of earlier starts. The starts are recorded ones, or their figures are given."""

import json
from dataclasses import replace

import pytest

from kvserve.core.evidence import Evidence
from kvserve.core.memory import Basis
from kvserve.core.observation import Observed, Verified
from kvserve.core.secrets import Mask
from kvserve.core.storage import cache_dir
from kvserve.core.units import GIB, MIB
from kvserve.planning.planner import make_plan
from kvserve.supervise.gpus import GpuMemory
from kvserve.supervise.prepare import make_job
from kvserve.supervise.verify import verify
from tests.accuracy import sglang, vllm
from tests.corpus import recorded
from tests.sglang import retelling
from tests.supervise.test_monitors import after, observed
from tests.support import codes, planned

RUNS = {row["id"]: row for row in (*vllm.gpu_runs(), *sglang.gpu_runs())}
EMPTY_START = {"context": 8192, "room": {"gpus": [1], "host": 1}, "capacity_tokens": 0}
CUDA_FAILURE = "llamacpp/recordings/logs/v1.0.0-dev-cuda-fail-oom.log"


def again(plan, changes=None, more_free=0, **facts):
    """As the next `check` on the same machine plans it."""
    machine = plan.facts.machine
    gpus = tuple(replace(gpu, free_bytes=gpu.free_bytes + more_free) for gpu in machine.gpus)
    here = {
        "evidence": Evidence.of("setup", ""),
        "conditions": "here",
        "machine": replace(machine, gpus=gpus),
    }
    profile = plan.profile.with_changes(changes or {})
    return make_plan(profile, plan.backend, replace(plan.facts, **here | facts))


def recorded_plan(name):
    return again((vllm if name.startswith("vllm") else retelling).plan_run(RUNS[name]))


def replay(name, plan=None):
    plan, folder = plan or recorded_plan(name), recorded("gpu-runs/recordings") / name
    pages = {"metrics": next(folder.glob("metrics*")), "server_info": folder / "server_info.json"}
    seen = observed(plan.backend.name, folder / "log.txt", models=folder / "v1_models.json", **pages)
    job = make_job(plan)
    job.notebook.verified(seen, verify(job.wanted, seen), RUNS[name]["process_mib_ready"] * MIB)
    return plan, seen


def llama(changes, free=24 * GIB):
    plan = planned("llamacpp", changes, gpu="rtx3090")
    return again(plan, more_free=free - plan.facts.machine.gpus[0].free_bytes)


def start(plan, process=300 * MIB, rows=()):
    """llama-server reports the planned sizes, and a compute buffer that grows with the context."""
    memory, working = plan.memory, 200 * MIB + 1100 * plan.settings.context
    sizes = {"weights_bytes": memory.weights.likely, "kv_bytes": memory.kv_bytes, "working_bytes": working}
    held = process and sum(sizes.values()) + process
    make_job(plan).notebook.verified(Observed(capacity_tokens=memory.capacity_tokens, **sizes), rows, held)
    return again(plan)


def die(plan, log=CUDA_FAILURE, secret=None):
    make_job(plan).notebook.failed_to_start(after(plan.backend.name, recorded(log)), Mask([secret]))
    return again(plan)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "name",
    [
        *(f"vllm-h100-{run}" for run in ("llama-auto", "gptoss-fp8-skip", "hybrid-auto", "mla-block16")),
        *(f"sglang-h100-{run}" for run in ("llama-auto", "llama-e4m3", "mla-page16")),
    ],
)
def test_the_next_plan_has_the_figures_of_a_real_start(name):
    plan, seen = replay(name)
    memory = again(plan).memory
    assert (memory.basis, memory.fits) == (Basis.MEASURED, True)
    assert (memory.weights.likely, memory.kv_bytes) == (seen.weights_bytes, seen.kv_bytes)
    assert memory.capacity_tokens == seen.capacity_tokens
    assert memory.overhead.low == memory.overhead.high
    assert memory.overhead.likely == memory.budget_bytes - seen.weights_bytes - seen.kv_bytes


@pytest.mark.slow
def test_a_share_that_was_measured_gives_a_longer_context_that_the_real_pool_holds():
    row = RUNS["vllm-h100-awq24-auto-fit"]
    words = [word.replace("-1", "4096") for word in row["argv"]]
    plan = again(vllm.plan_run(row | {"argv": words}))
    seen = Observed(capacity_tokens=12096, weights_bytes=round(18.49 * GIB), kv_bytes=round(2.95 * GIB))
    make_job(plan).notebook.verified(seen, (), None)
    assert plan.max_context < 0.9 * 12096 < again(plan).max_context <= 12096


@pytest.mark.parametrize("process", [300 * MIB, None])
def test_a_tight_plan_that_has_started_fits_until_less_is_free(process):
    required = llama({"context": 32768}).memory.required
    plan = llama({"context": 32768}, free=required.high - 100 * MIB)
    assert "memory-tight" in codes(plan)
    assert start(plan, process).verdict == "yes"
    assert not again(plan, more_free=-GIB).memory.fits


def test_max_grows_once_keeps_room_for_a_busy_server_and_settles():
    plans = [llama({"context": "max"}, free=20 * GIB)]
    for _ in range(5):
        plans.append(start(plans[-1]))
    first, *later = (plan.settings.context for plan in plans)
    assert len(set(later)) == 1
    assert later[0] > first
    memory = plans[-1].memory
    assert memory.required.likely + 35 * MIB <= memory.budget_bytes


def test_a_kept_cache_keeps_its_context():
    plan = llama({"context": "max", "kv_cache.persist": True}, free=20 * GIB)
    measured = start(plan)
    assert (measured.memory.basis, measured.launch.argv) == (Basis.MEASURED, plan.launch.argv)


@pytest.mark.slow
@pytest.mark.parametrize("context", ["auto", "max", 16384])
def test_an_automatic_placement_settles(context):
    plans = [llama({"context": context, "gpu_layers": "auto"}, free=10 * GIB)]
    for _ in range(3):
        plans.append(start(plans[-1]))
    assert {plan.settings.gpu_layers for plan in plans} == {plans[0].settings.gpu_layers} != {"all"}
    assert len({plan.settings.context for plan in plans[1:]}) == 1
    same = {"gpu_layers": plans[0].settings.gpu_layers, "context": plans[0].settings.context}
    assert again(plans[0], same).memory.basis is Basis.MEASURED
    assert again(plans[0], same | {"gpu_layers": 3}).memory.basis is Basis.FORMULA


@pytest.mark.slow
def test_an_unknown_architecture_is_known_at_the_context_that_started():
    known = llama({"context": 8192})
    model = replace(known.facts.model, model=known.facts.model.model.unsized("it is new"), from_shape=False)
    plan = again(known, model=model)
    assert plan.verdict == "unknown"
    seen = Observed(capacity_tokens=8192, weights_bytes=15 * GIB, kv_bytes=GIB, working_bytes=200 * MIB)
    make_job(plan).notebook.verified(seen, (), None)
    measured = again(plan)
    assert (measured.verdict, measured.memory.kv_bytes, measured.memory.capacity_tokens) == ("yes", GIB, 8192)
    assert again(plan, more_free=-9 * GIB).verdict == "no"
    assert again(plan, {"context": 16384}).verdict == "unknown"


def test_other_settings_or_conditions_and_a_contradicted_start_use_the_formulas():
    plan = llama({"context": 8192})
    assert start(plan, rows=[Verified("k", "f16", "q8_0", False)]).memory.basis is Basis.FORMULA
    assert start(plan).memory.basis is Basis.MEASURED
    assert again(plan, {"concurrency": 2}).memory.basis is Basis.FORMULA
    assert again(plan, conditions="another driver").memory.basis is Basis.FORMULA


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "damage", ["text", {"starts": [{"context": 8192}]}, {"starts": [EMPTY_START]}, {"shortage": {}}]
)
def test_a_damaged_record_is_a_miss(damage):
    plan = llama({"context": 8192})
    start(plan)
    (path,) = (cache_dir() / "evidence").iterdir()
    entry = json.loads(path.read_text())
    path.write_text(json.dumps(entry | {"value": dict.fromkeys(entry["value"], damage)}))
    assert again(plan).as_json() == plan.as_json()


def test_a_start_that_ran_out_is_refused_until_more_is_free_or_one_succeeds():
    plan = llama({"context": 32768}, free=22 * GIB)
    (error,) = die(plan).errors
    assert (plan.verdict, error.code) == ("yes", "ran-out-of-memory")
    assert "cudaMalloc failed" in error.message
    assert again(plan, error.set).verdict == "yes"
    verdicts = [again(plan, {"context": context}).verdict for context in (16384, 24576, 36864)]
    assert verdicts == ["yes", "unknown", "no"]
    assert again(plan, {"context": "max"}).settings.context == 16384
    assert again(plan, more_free=GIB).verdict == "yes"
    assert start(again(plan)).verdict == "yes"


def test_the_engines_words_are_stored_without_secrets():
    die(llama({"context": 8192}), secret="cudaMalloc")
    (path,) = (cache_dir() / "evidence").iterdir()
    assert "out of memory" in path.read_text()
    assert "cudaMalloc" not in path.read_text()


def test_one_shortage_does_not_refuse_what_has_started_with_as_little():
    assert die(start(llama({"context": 32768}))).verdict == "yes"


@pytest.mark.slow
def test_a_longer_context_that_fails_in_silence_is_not_chosen_again_and_not_refused():
    first = llama({"context": "max"}, free=20 * GIB)
    longer = start(first)
    fallen_back = die(longer, "llamacpp/recordings/logs/v1.0.0-dev-cuda-ok-swa.log")
    assert fallen_back.settings.context == start(fallen_back).settings.context == first.settings.context
    assert again(first, {"context": longer.settings.context}).ok


@pytest.mark.slow
def test_a_server_that_runs_out_once_it_is_busy_takes_back_what_its_start_promised():
    first = llama({"context": "max"}, free=20 * GIB)
    longer = start(first)
    start(longer)
    make_job(longer).notebook.failed_while_serving(after("llamacpp", recorded(CUDA_FAILURE)))
    assert again(first).settings.context == start(again(first)).settings.context == first.settings.context


def test_a_cache_in_host_ram_is_not_charged_to_the_gpu():
    plan = llama({"context": 8192, "backends.llamacpp.args": ["--no-kv-offload"]})
    seen = observed("llamacpp", recorded("llamacpp/recordings/logs/v1.0.0-dev-cuda-no-kv-offload.log"))
    make_job(plan).notebook.verified(seen, (), None)
    memory = again(plan).memory
    assert (memory.basis, memory.kv_bytes) == (Basis.MEASURED, 0)
    assert seen.kv_bytes


def test_a_lack_of_host_ram_is_not_held_against_the_gpu():
    assert die(llama({"context": 8192}), "llamacpp/recordings/logs/llama-server-fail-out-of-memory.txt").ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("vllm-h100-fail-awq24-auto-32k", None),
        ("vllm-h100-fail-mla-fp8-block16", "memory_fraction"),
        ("vllm-h100-fail-no-kv-memory", None),
        ("sglang-h100-fail-no-kv-memory", None),
    ],
)
def test_real_shortages_are_quoted_with_a_fix_that_passes(name, key):
    plan = die(recorded_plan(name), f"gpu-runs/recordings/{name}/log.txt")
    (error,) = (each for each in plan.errors if each.code == "ran-out-of-memory")
    assert "Error: " in error.message
    assert again(plan, error.set).ok
    assert key is None or key in error.set


@pytest.mark.slow
def test_other_failures_are_no_shortage():
    for name in ("vllm-h100-fail-above-free", "vllm-h100-fail-fa-e5m2", "sglang-h100-kill-core"):
        plan = die(recorded_plan(name), f"gpu-runs/recordings/{name}/log.txt")
        assert "ran-out-of-memory" not in codes(plan)


class Meter:
    def __init__(self, used):
        self.used, self.held = used, 0

    def in_use(self):
        return self.used + self.held

    def held_by(self, pids):
        return self.held if pids else 0


def test_a_program_that_takes_memory_during_the_start_is_noticed():
    meter = Meter(GIB)
    gpus = GpuMemory([meter])
    gpus.mark()
    assert gpus.others_changed([3 * GIB], ())
    meter.held = 9 * GIB
    assert not gpus.others_changed([GIB], {1})
    meter.used += GIB
    assert gpus.others_changed([GIB], {1})
    meter.held = 0
    assert gpus.others_changed([GIB], ())
