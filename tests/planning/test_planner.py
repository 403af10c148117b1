from dataclasses import replace

import pytest

from kvserve import load_profile
from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Holder
from kvserve.model.description import Model
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.planning.planner import make_plan
from tests.support import LLAMA_8B, codes, flag_value, planned

GIB = 2**30


def finding(plan, code):
    return next(found for found in plan.findings if found.code == code)


def fixed(plan, code):
    return make_plan(plan.profile.with_changes(finding(plan, code).set), plan.backend, plan.facts)


def machine(name, **gpu_changes):
    named = named_machine(name)
    gpus = tuple(replace(gpu, **gpu_changes) for gpu in named.gpus)
    return replace(named, gpus=gpus, ram_bytes=64 * GIB, free_ram_bytes=32 * GIB)


@pytest.mark.parametrize(
    ("backend", "changes", "pair", "is_warned"),
    [
        ("vllm", {"kv_cache.precision": "8bit"}, ("fp8_e4m3",) * 2, False),
        ("vllm", {"kv_cache.precision": "f16"}, ("bf16",) * 2, False),
        ("vllm", {"kv_cache.precision": "q8_0"}, ("fp8_e4m3",) * 2, True),
        ("vllm", {"kv_cache.k": "16bit", "kv_cache.v": "fp8"}, ("bf16",) * 2, True),
        ("sglang", {"kv_cache.k": "q8_0", "kv_cache.v": "q4_0"}, ("fp8_e4m3",) * 2, True),
        ("llamacpp", {"kv_cache.k": "8bit", "kv_cache.v": "4bit"}, ("q8_0", "q4_0"), False),
        ("llamacpp", {"kv_cache.precision": "nvfp4"}, ("q4_0",) * 2, True),
        ("llamacpp", {"kv_cache.precision": "auto"}, ("f16",) * 2, False),
    ],
)
def test_precision_is_honoured_or_its_substitute_is_named(backend, changes, pair, is_warned):
    plan = planned(backend, changes)
    assert (plan.settings.k, plan.settings.v) == pair
    assert ("cache-type-substituted" in codes(plan, "warning")) == is_warned
    assert plan.ok


def test_a_class_widens_where_an_exact_type_is_refused():
    sinks = {"gpu": "rtx3090", "shape": LLAMA_8B | {"sinks": True, "weights": "1GiB"}}
    widened = planned("vllm", {"kv_cache.precision": "nvfp4"}, **sinks)
    assert not widened.ok
    assert fixed(widened, widened.errors[0].code).ok
    on_turing = planned(
        "sglang", {"kv_cache.precision": "4bit"}, gpu="t4", shape=LLAMA_8B | {"weights": "1GiB"}
    )
    assert (on_turing.ok, "cache-class-widened" in codes(on_turing)) == (True, True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_context_max_is_the_last_that_fits(backend):
    plan = planned(backend, {"context": "max"}, gpu="rtx5090")
    assert 32768 < plan.settings.context == plan.max_context < 131072
    assert plan.memory.fits
    assert not planned(backend, {"context": plan.settings.context + 256}, gpu="rtx5090").memory.fits


@pytest.mark.parametrize("backend", BACKENDS)
def test_context_auto_and_model(backend):
    assert planned(backend).settings.context == 32768
    assert planned(backend, shape=LLAMA_8B | {"max_context": 4000}).settings.context == 4000
    assert planned(backend, {"context": "model"}).settings.context == 131072
    heavy = planned(backend, gpu="rtx5090", shape=LLAMA_8B | {"kv_heads": 32})
    assert (heavy.ok, heavy.settings.context < 32768) == (True, True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_size_needed_is_just_the_requests(backend):
    plan = planned(backend, {"context": "8k", "kv_cache.size": "needed"})
    assert plan.ok
    assert plan.memory.kv_bytes == pytest.approx(GIB, rel=0.02)


def test_rope_scaling_raises_the_limit():
    short = {"shape": LLAMA_8B | {"max_context": 32768}}
    refused = planned("vllm", {"context": "64k"}, **short)
    assert finding(refused, "context-above-model").set == {"context": 32768}
    assert planned("vllm", {"context": "64k", "model.rope_scaling.factor": 2}, **short).ok


def test_what_would_fit_is_listed_least_harmful_first():
    plan = planned("vllm", {"context": "64k", "concurrency": 2}, gpu="2xrtx5090")
    fix = finding(plan, "does-not-fit").fix
    places = [fix.index(words) for words in ("fp8_e4m3", "a context of", "concurrency 1", "2 GPUs")]
    assert places == sorted(places)
    assert fixed(plan, "does-not-fit").memory.fits


def test_changes_are_combined_where_no_single_one_fits():
    plan = planned("vllm", {"context": "128k", "concurrency": 512, "memory_fraction": 0.5}, gpu="rtx4090")
    assert len(finding(plan, "does-not-fit").set) > 1
    assert fixed(plan, "does-not-fit").memory.fits


def test_memory_holders_are_named():
    busy = machine("rtx4090", free_bytes=10 * GIB, holders=(Holder(42, "trainer", 13 * GIB),))
    assert "trainer (pid 42) holds 13 GiB" in finding(planned("llamacpp", gpu=busy), "does-not-fit").message


def test_offload_is_checked_against_host_ram():
    def severity(size):
        plan = planned("llamacpp", {"kv_cache.offload": size}, gpu=machine("h100"))
        return next((found.severity for found in plan.findings if found.code == "host-ram-short"), None)

    assert [severity(size) for size in ("8G", "48G", "100G")] == [None, "warning", "error"]


def test_args_replace_a_default_and_are_checked():
    plan = planned("vllm", {"backends.vllm.args": ["--max_model_len=200k"]})
    assert (plan.settings.context, flag_value(plan, "--max-model-len")) == (200_000, None)
    assert plan.launch.argv[-1] == "--max_model_len=200k"
    assert fixed(plan, "context-above-model").ok


@pytest.mark.parametrize(
    ("backend", "changes", "args", "code"),
    [
        ("vllm", {"context": "8k"}, ["--max-model-l", "4096"], "args-clash"),
        ("vllm", {"kv_cache.k": "fp8"}, ["--kv-cache-dtype", "auto"], "args-clash"),
        ("vllm", {"kv_cache.prefix_caching": True}, ["--no-enable-prefix-caching"], "args-clash"),
        ("sglang", {"memory_fraction": 0.9}, ["--mem-frac", "0.8"], "args-clash"),
        ("llamacpp", {"kv_cache.precision": "8bit"}, ["-ctv", "q4_0"], "args-clash"),
        ("vllm", {}, ["--swap-space", "6"], "args-unknown-flag"),
        ("vllm", {}, ["--max-num-seqs 4"], "args-unknown-flag"),
        ("vllm", {}, ["--gpu-memory-utilization", "90"], "args-bad-value"),
        ("llamacpp", {}, ["-c", "32k"], "args-bad-value"),
        ("llamacpp", {}, ["--threads=4"], "args-bad-value"),
    ],
)
def test_bad_args_are_refused_with_a_fix(backend, changes, args, code):
    plan = planned(backend, changes | {f"backends.{backend}.args": args})
    assert codes(plan, "error") == [code]
    assert fixed(plan, code).ok


def test_a_split_that_does_not_divide_the_heads_gets_one_that_does():
    plan = planned("vllm", {"parallel.tensor": 6}, gpu="6xl40s", shape=LLAMA_8B | {"attention_heads": 40})
    assert finding(plan, "tensor-parallel-heads").set == {"parallel.tensor": 4}


def test_only_the_planned_gpus_are_visible_to_the_engine():
    assert planned("vllm", gpu="4xh100").launch.env["CUDA_VISIBLE_DEVICES"] == "0"
    assert planned("llamacpp", {"gpus": [3, 1]}, gpu="4xh100").launch.env["CUDA_VISIBLE_DEVICES"] == "3,1"
    assert codes(planned("vllm", {"gpus": [4]}, gpu="4xh100"), "error") == ["gpu-not-found"]
    assert codes(planned("vllm", {"parallel.tensor": 2}), "error") == ["too-few-gpus"]


def test_odd_hardware():
    assert "mixed-gpus" in codes(planned("vllm", {"parallel.tensor": 2}, gpu="rtx4090+rtx3090"))
    assert "mig-split" in codes(
        planned("vllm", {"parallel.tensor": 2}, gpu=machine("2xh100", mig=True)), "error"
    )
    vllm = get_backend("vllm")
    built = replace(vllm.assume(vllm.newest), cuda=(13, 0))
    for cuda, errors in (((12, 4), ["driver-too-old"]), ((13, 0), [])):
        assert (
            codes(planned("vllm", gpu=replace(machine("h100"), cuda=cuda), engine=built), "error") == errors
        )


@pytest.mark.parametrize(
    ("backend", "gpu"), [("vllm", "amd:192GiB"), ("sglang", "amd:192GiB"), ("vllm", "arc-pro-b70")]
)
def test_a_gpu_without_rules_gets_unknown(backend, gpu):
    assert planned(backend, {"kv_cache.precision": "8bit"}, gpu=gpu).verdict == "unknown"


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_unknown_model_gets_unknown(backend):
    plan = planned(backend, model=Model(unknown_reason="it is new"))
    assert (plan.verdict, plan.memory.fits) == ("unknown", None)


def test_releases_outside_the_rules():
    assert planned("vllm", {"backends.vllm.args": ["--novel"]}, version="0.9.0").verdict == "unknown"
    newer = planned("vllm", version="0.40.0")
    assert (newer.verdict, "engine-newer" in codes(newer)) == ("yes", True)


def test_promises_that_cannot_be_kept_are_errors_and_the_rest_warnings():
    assert codes(planned("vllm", {"kv_cache.overflow": "shift"}), "error") == ["setting-unsupported"]
    assert "setting-unsupported" in codes(planned("llamacpp", {"kv_cache.block_size": 32}), "warning")


def test_quality_advice():
    plan = planned("llamacpp", {"kv_cache.precision": "q4_0", "context": "64k"})
    assert {"quality-4bit-keys", "quality-4bit-values"} <= set(codes(plan, "warning"))
    assert "memory-fraction-high" in codes(planned("vllm", {"memory_fraction": 0.96}), "warning")


@pytest.mark.parametrize(
    ("model", "gpu", "version", "expected"),
    [
        ({"hf": "a/b"}, "h100", None, "vllm"),
        ({"hf": "a/b"}, "h100", "0.5.16", "sglang"),
        ({"hf": "a/b"}, "none", None, "llamacpp"),
        ({"hf": "a/b", "gguf": "a/b:Q4_0"}, "h100", None, "llamacpp"),
        ({"hf": "a/b", "gguf": "a/b:Q4_0"}, "h100", "0.26.0", "vllm"),
    ],
)
def test_backend_auto(model, gpu, version, expected):
    profile = load_profile({"model": model | {"shape": LLAMA_8B}})
    assert plan_with(profile, Gatherer(gpu, version)).backend.name == expected


def test_backend_auto_says_why_it_passed_an_engine_over():
    keys = {"model": {"hf": "a/b", "shape": LLAMA_8B}, "backends": {"vllm": {"args": ["--no-such-flag"]}}}
    plan = plan_with(load_profile(keys), Gatherer("h100"))
    assert plan.backend.name == "sglang"
    assert "--no-such-flag" in finding(plan, "engine-passed-over").message


@pytest.mark.parametrize("backend", ["auto", "llamacpp"])
def test_a_command_that_is_not_here_is_reported(backend, tmp_path):
    keys = {"model": {"gguf": "a/b:Q4_0", "shape": LLAMA_8B}, "backend": backend}
    profile = load_profile(keys, {"backends.llamacpp.command": str(tmp_path / "llama-sever")})
    assert "llama-sever" in finding(plan_with(profile, Gatherer()), "engine-not-found").message
    assert "engine-not-found" not in codes(plan_with(profile, Gatherer("h100")))


def test_a_tight_fit_says_when_the_likeliest_figures_fall_short():
    seen = set()
    for context in range(16384, 40000, 1024):
        plan = planned("vllm", {"context": context}, gpu="l4")
        for message in (each.message for each in plan.findings if each.code == "memory-tight"):
            is_short = plan.memory.capacity_tokens < context
            assert ("likeliest figures do not fit" in message) == is_short
            seen.add(is_short)
    assert seen == {True, False}
