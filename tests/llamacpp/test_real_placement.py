"""Seeded random placements on the real llama.cpp, with two software Vulkan devices as its GPUs."""

import os
import random
import re
import subprocess
from dataclasses import replace

import pytest

import kvserve
from kvserve.backends import get_backend
from kvserve.backends.llamacpp.memory import predict_devices
from kvserve.core.units import GIB, MIB
from kvserve.hardware.machine import Machine
from kvserve.planning.facts import Gatherer
from kvserve.planning.planner import make_plan
from kvserve.supervise.prepare import make_job
from kvserve.supervise.verify import verify
from tests import support
from tests.tiny_models import sparse_moe, tiny_adapter, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vulkan")]

SEEDS = int(os.environ.get("KVSERVE_TEST_SEEDS", "0"))
# Mesa's one device, twice.
TWO_DEVICES = {"GGML_VK_VISIBLE_DEVICES": "0,0", "GGML_NO_BACKTRACE": "1"}
PATTERNS = (
    "exps=CPU",
    r"blk\.[0-2]\.ffn_(up|down)=CPU",
    r"blk\.\d*[135]\.attn_=CPU",
    r"blk\.[24]\.ffn_.*=Vulkan1",
    r"blk\.5\.ffn_up=Vulkan0,ffn_up=CPU",
    "token_embd=CPU",
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = {kind: tiny_model(kind, folder) for kind in ("moe", "mtp", "dense", "swa")}
    return made | {"lora": tiny_adapter(folder), "large": sparse_moe(folder)}


def random_placement(chance, layers):
    args = ["--threads", "1"]
    args += ["-ot", chance.choice(PATTERNS)] if chance.random() < 0.5 else []
    args += ["-ts", chance.choice(["1,2", "5,1", "0,1"])] if chance.random() < 0.4 else []
    args += ["-nkvo"] if chance.random() < 0.1 else []
    changes = {
        "context": chance.choice([2048, 5000, 8192]),
        "concurrency": chance.choice([1, 1, 2]),
        "flash_attention": "on",
        "kv_cache.precision": chance.choice(["f16", "q8_0"]),
        "gpu_layers": chance.choice(["all", "all", "auto", chance.randint(1, layers)]),
    }
    experts = chance.choice([0, "all", "auto", chance.randint(1, layers), chance.randint(1, layers)])
    if chance.random() < 0.3 and experts != "auto":
        return changes, [*args, *(["-cmoe"] if experts == "all" else ["-ncmoe", str(experts)])]
    return changes | {"cpu_experts": experts}, args


def plan_on_two(model, changes, args):
    keys = {"model": str(model), "server": {"port": support.free_port()}}
    own = {"backends.llamacpp.args": args, "backends.llamacpp.env": TWO_DEVICES}
    profile, backend = kvserve.load_profile(keys, changes | own), get_backend("llamacpp")
    facts = Gatherer(Machine(is_local=True)).facts(backend, profile)
    # The driver reports the host's RAM as its memory, and the placements must not depend on that.
    sizes = dict.fromkeys(("total_bytes", "free_bytes", "nominal_bytes"), 2 * GIB)
    first, second = (replace(gpu, **sizes) for gpu in facts.machine.gpus)
    facts = replace(facts, machine=replace(facts.machine, gpus=(first, second), cards=((first,), (second,))))
    return make_plan(profile, backend, facts, thorough=False)


def fit_params(plan):
    """MiB of weights and of cache, rounded down: on each GPU that has any, and then on the host."""
    takes = "-m -c -np -ctk -ctv -fa -ngl -cmoe -ncmoe -ot -ts -nkvo"
    flags = plan.backend.grammar(plan.facts.engine).split(plan.launch.argv[1:]).called(*takes.split())
    argv = [
        support.program("llama-fit-params"),
        *(word for flag in flags for word in flag.words),
        "-fitp",
        "on",
    ]
    table = subprocess.run(
        argv, env=os.environ | TWO_DEVICES, capture_output=True, text=True, check=True
    ).stdout
    rows = [(int(weights), int(cache)) for weights, cache in re.findall(r"(?m)^\w+ (\d+) (\d+) \d+", table)]
    return [row for row in rows[:-1] if any(row)], rows[-1]


@pytest.mark.parametrize("seed", range(SEEDS or 20))
def test_every_device_holds_what_llama_fit_params_says(models, seed):
    plan = plan_on_two(models["large"], *random_placement(random.Random(seed), 12))
    gpus, host = fit_params(plan)
    planned = [(each.weights / MIB, each.cache / MIB) for each in plan.memory.buffers]
    assert [size for row in planned for size in row] == pytest.approx(
        [size for row in gpus for size in row], abs=1
    )
    on_host = [part for part in plan.memory.parts if part.place == "host"]
    sizes = [
        sum(part.size.likely for part in on_host if part.role == role) / MIB for role in ("weights", "cache")
    ]
    assert sizes == pytest.approx(host, abs=1)


def test_an_automatic_placement_fits_the_devices(models):
    plan = plan_on_two(models["large"], {"context": "32k", "cpu_experts": "auto"}, [])
    devices = predict_devices(plan.decision.resolved, plan.settings)
    assert 0 < plan.settings.cpu_experts < 12
    for (weights, cache), device in zip(fit_params(plan)[0], devices, strict=True):
        assert GIB / 2 < (weights + cache) * MIB < device.budget_bytes - device.overhead.likely


@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(SEEDS or 3))
def test_up_verifies_every_device(models, seed):
    chance = random.Random(seed)
    changes, args = random_placement(chance, 5)
    model, more = [
        ("moe", {"speculation.model": str(models[chance.choice(["dense", "swa"])])}),
        ("mtp", {"speculation.method": "mtp", "speculation.tokens": chance.randint(1, 6)}),
        ("moe", {"model.adapters.tiny": str(models["lora"]), "speculation.method": "ngram"}),
    ][seed % 3]
    # Each further cache type has shaders of its own to compile.
    changes |= more | {"kv_cache.precision": "f16"}
    plan = plan_on_two(models[model], changes, args)
    with kvserve.serve(plan) as server:
        rows = {row.setting: row for row in server.verified}
    assert {"speculation", "gpu0_weights_bytes", "gpu0_cache_bytes"} <= {
        name for name in rows if rows[name].ok
    }
    assert [row for row in rows.values() if row.ok is False] == []
    longer = plan_on_two(models[model], changes | {"context": 16384, "gpu_layers": "all"}, [])
    assert any(
        row.ok is False
        for row in verify(make_job(longer).wanted, server.observed)
        if row.setting.endswith("_bytes")
    )
