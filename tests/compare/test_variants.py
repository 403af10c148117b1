"""Which variants are made, and how much is asked of them. Nothing is started."""

import pytest

from kvserve.backends.contract.sampler import get_sampler
from kvserve.compare import saving
from kvserve.compare.variants import changed, choose_variants
from kvserve.compare.workload import make_material, size_workload
from kvserve.core.errors import KvserveError, UsageError
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.profile.loading import load_profile
from tests.compare.made_up import judged
from tests.support import LLAMA_8B, flag_value, kvserve

SLIDING = LLAMA_8B | {"groups": [{"layers": "0-30/2", "sliding_window": 1024}]}


def profile(changes=None, shape=LLAMA_8B):
    return load_profile(
        {"backend": "vllm", "model": {"hf": "org/model", "shape": shape}, "context": "8k"}, changes
    )


def variants(*vary, changes=None, shape=LLAMA_8B, gpu="h100"):
    return choose_variants([profile(changes, shape)], vary, Gatherer(gpu))


def labels(found):
    return [variant.label for variant in found]


def test_by_default_the_profile_meets_a_true_16_bit_baseline():
    baseline, own = variants(changes={"kv_cache.k": "fp8", "kv_cache.v": "fp8"})
    assert (baseline.plan.settings.k, baseline.plan.settings.v, own.plan.settings.k) == (
        "bf16",
        "bf16",
        "fp8_e4m3",
    )


def test_vllm_on_a_cpu_takes_its_noise_floor_from_wider_arithmetic():
    asked = {
        "gpus": "none",
        "kv_cache.precision": "f16",
        "backends.vllm.args": ["--dtype=half", "--seed", "1"],
    }
    baseline = plan_with(profile(asked), Gatherer())
    control = get_sampler("vllm").controls(baseline.decision)[0]
    wider = plan_with(changed(baseline, control.changes), Gatherer())
    assert (baseline.settings.k, wider.settings.k) == ("f16", "f32")
    assert wider.decision.options.args == ("--seed", "1", "--dtype", "float32")

    on_gpu = plan_with(profile(), Gatherer("h100"))
    assert get_sampler("vllm").controls(on_gpu.decision)[0].concurrent


def test_a_sliding_window_model_is_also_tried_with_those_layers_skipped():
    found = variants(changes={"kv_cache.precision": "fp8"}, shape=SLIDING)
    assert labels(found) == ["bf16", "fp8_e4m3", "fp8_e4m3 skip=sliding"]
    assert found[2].plan.decision.options.kv_cache.skip_layers == ("sliding_window",)


def test_an_engine_that_cannot_skip_layers_says_so():
    found = variants(changes={"kv_cache.precision": "q8_0", "backend": "llamacpp"}, shape=SLIDING)
    assert labels(found) == ["f16", "q8_0"]
    assert "cannot be left at 16 bits" in found[1].notes[0]


def test_a_16_bit_profile_is_compared_with_8_bits():
    assert labels(variants()) == ["bf16", "fp8_e4m3"]


def test_a_passed_flag_gives_way_to_the_varied_key():
    baseline, own = variants(changes={"backends.vllm.args": ["--kv-cache-dtype", "fp8", "--enforce-eager"]})
    assert (baseline.plan.ok, baseline.plan.settings.k, own.plan.settings.k) == (True, "bf16", "fp8_e4m3")
    assert "--enforce-eager" in baseline.plan.launch.argv


def test_a_baseline_that_does_not_fit_gets_a_shorter_context():
    baseline, own = variants(changes={"kv_cache.precision": "fp8", "context": "64k"}, gpu="rtx4090")
    assert (baseline.plan.ok, own.plan.ok, own.plan.settings.context) == (True, True, 65536)
    assert int(flag_value(baseline.plan, "--max-model-len")) == baseline.changes["context"] < 65536
    assert "65,536 tokens do not fit" in baseline.notes[0]


@pytest.mark.parametrize(
    ("vary", "expected"),
    [
        (["kv_cache.precision=f16,f16"], ["f16", "f16 #2"]),
        (["KV-Cache.Precision = bf16,\xa0fp8,"], ["bf16", "fp8"]),
        (["precision=fp8"], ["default", "fp8"]),
        (["backend=vllm,SGLang"], ["vllm", "SGLang"]),
        (["skip_layers=none,[0, 1],2-3"], ["skip_layers=none", "skip_layers=[0, 1]", "skip_layers=2-3"]),
        (
            ["precision=bf16,fp8", "context=4k,8k"],
            [f"{a} context={b}" for a in ("bf16", "fp8") for b in ("4k", "8k")],
        ),
    ],
)
def test_vary(vary, expected):
    assert labels(variants(*vary)) == expected


def test_values_reach_their_variants():
    assert [each.plan.backend.name for each in variants("backend=vllm,sglang")] == ["vllm", "sglang"]
    skipped = [each.plan.decision.options.kv_cache.skip_layers for each in variants("skip_layers=none,[0,1]")]
    assert skipped == [(), (0, 1)]


def test_several_profiles_go_by_their_names():
    profiles = [profile({"name": "old"}), profile({"name": "new", "kv_cache.precision": "fp8"})]
    assert labels(choose_variants(profiles, (), Gatherer("h100"))) == ["old", "new"]


@pytest.mark.parametrize(
    ("vary", "cause"),
    [
        (["precision"], "write KEY=A,B"),
        (["precision=,"], "write KEY=A,B"),
        (["kv_cache.precison=f16,fp8"], "--vary kv_cache.precison.*precision"),
        (["precision=f16,q8"], "--vary kv_cache.precision.*q8_0"),
        (["skip_layers=[0,1"], "--vary kv_cache.skip_layers"),
        (["precision=f16", "kv_cache.precision=fp8"], "given twice"),
        ([f"{key}=1,2,3,4,5" for key in ("concurrency", "max_requests", "gpu_layers")], "125 variants"),
    ],
)
def test_a_bad_vary_is_refused(vary, cause):
    with pytest.raises(KvserveError, match=cause):
        variants(*vary)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "arguments",
    [
        ["--max-kl", "-1"],
        ["--max-kl", "nan"],
        ["--concurrency", "0"],
        ["--concurrency", "5000"],
        ["--input-lengths", "lots"],
        ["--input-lengths", "8k"],
        ["--prompts", "absent.txt"],
        ["--out", "taken/folder"],
        ["--write-best", "taken"],
    ],
    ids=" ".join,
)
def test_bad_usage_ends_before_any_server_starts(tmp_path, arguments):
    (tmp_path / "taken").write_text("model: my/own\n")
    result = kvserve("compare", "quickstart", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert arguments[0] in result.stderr or arguments[1] in result.stderr
    assert (tmp_path / "taken").read_text() == "model: my/own\n"
    assert not (tmp_path / "state/servers").exists()


def test_the_best_profile_launches_what_was_measured(tmp_path):
    own = {"backends.vllm.args": ["--enforce-eager"], "backends.vllm.env": {"A": "1"}, "server.port": 9000}
    best = variants("precision=bf16,fp8", changes=own)[1]
    for _ in range(2):
        saving.write_best(judged(), best, saving.prepare_best(str(tmp_path / "best.yaml")))
    again = choose_variants([load_profile(tmp_path / "best.yaml")] * 2, (), Gatherer("h100"))[0]
    assert again.plan.launch == best.plan.launch
    assert flag_value(again.plan, "--port") == "9000"


@pytest.mark.parametrize("context", [512, 1024, 4096, 131072])
@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize("on_gpu", [True, False])
def test_all_material_fits_the_context(context, quick, on_gpu):
    def count(text):
        return len(text) // 4

    workload = size_workload(context, quick=quick, on_gpu=on_gpu)
    material = make_material(workload, count)
    for document in material.documents:
        assert count(document.text) + workload.drift_tokens + 32 <= context
        places = [document.text.index(f"{needle.cue} {needle.code}.") for needle in document.needles]
        assert places == sorted(places)
        assert places[0] == 0
        assert document.text.endswith(f"{document.needles[-1].code}.")
    for length, text in material.fillers.items():
        assert 0.8 * length < count(text) < length <= context - workload.output_tokens
    assert sum(count(turn["content"]) + 4 for turn in material.conversation[0].messages) < context
    if not quick:
        assert count(material.documents[-1].text) > 0.97 * context - 200


def test_too_short_a_context_is_refused():
    with pytest.raises(UsageError, match="512 tokens or more"):
        size_workload(256, quick=True, on_gpu=False)
