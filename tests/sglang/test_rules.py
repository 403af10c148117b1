import random
from dataclasses import replace

import pytest

from kvserve.core.units import GIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.model.description import Model, Weights
from kvserve.planning.planner import make_plan
from tests.sglang.configs import CONFIGS
from tests.sglang.retelling import ARGS, BACKEND, model, plan_args
from tests.support import codes, few_then_all, planned

UNKNOWN = Model(unknown_reason="it is not named")


def sized(name, gib, **changes):
    return model(name, weights=Weights(round(gib * GIB)), **changes)


def dense(layers, heads, kv_heads, limit, gib):
    base = model("llama-8b")
    layer = replace(base.layers[0], attention=replace(base.attentions[0], heads=heads, kv_heads=kv_heads))
    return Model((layer,) * layers, max_context=limit, weights=Weights(round(gib * GIB)))


YARN = '{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}}'
# Issues and pull requests of sgl-project/sglang. Where a report names no release, one of its time stands in.
REPORTS = {
    "20820": (
        "--tp 4 --kv-cache-dtype fp8_e4m3 --attention-backend fa3 --disable-radix-cache",
        *("4xh100", "0.5.9", dense(62, 48, 8, 196608, 214), "warning", "sglang-fa3-fp8-quality"),
    ),
    "18550": (
        "--kv-cache-dtype fp8_e5m2 --attention-backend fa3",
        *("h100", "0.5.9", UNKNOWN, "warning", "sglang-backend-replaced"),
    ),
    "22671": (
        "--tp 8 --kv-cache-dtype fp8_e4m3",
        *("8xb300", "0.5.10", sized("deepseek-v32", 704, family="glm_moe_dsa")),
        *("warning", "sglang-sparse-fp8-quality"),
    ),
    "4048, on 96 GB cards": (
        "--tp 8 --mem-fraction-static 0.9 --context-length 163840",
        *("8xh20", "0.5.17", sized("deepseek-v3", 641), "error", "does-not-fit"),
    ),
    "8016": (
        f"--json-model-override-args {YARN}",
        *("h100", "0.5.9", model("qwen3-8b"), "warning", "rope-scaling-unused"),
    ),
    "4895": (
        "--context-length 131072",
        *("rtx4090", "0.5.9", sized("gemma3", 18.82), "error", "does-not-fit"),
    ),
    "9140": ("--attention-backend trtllm_mha", "rtx5090", "0.5.9", UNKNOWN, "error", "sglang-backend-gpu"),
    "a DGX Spark": (
        "--prefill-attention-backend trtllm_mha",
        *("dgxspark", "0.5.18", UNKNOWN, "error", "sglang-backend-gpu"),
    ),
    "35080": (
        "--attention-backend flashinfer",
        *("b300", "0.5.17", model("qwen3.5"), "error", "sglang-backend-model"),
    ),
    "24224": (
        "--tp 4 --attention-backend triton --sampling-backend pytorch",
        *("4xt4", "0.5.11", UNKNOWN, "warning", "sglang-turing-kernels"),
    ),
}


@pytest.mark.parametrize("report", REPORTS)
def test_reported_failures_are_found(report):
    args, gpu, version, described, severity, code = REPORTS[report]
    plan = plan_args(args, gpu=gpu, version=version, model=described)
    assert code in codes(plan, severity)
    assert plan.ok == (severity == "warning")


@pytest.mark.parametrize("version", ["0.5.9", "1.0.1"])
@pytest.mark.parametrize(
    ("args", "gpu", "described"),
    [
        (
            "--tp 8 --disable-radix-cache --mem-fraction-static 0.87",
            "8xh100",
            dense(126, 128, 8, 131072, 454),
        ),
        ("--tp 4 --mem-fraction-static 0.93 --context-length 40960", "4xh100", dense(94, 64, 4, 40960, 220)),
    ],
)
def test_reported_tight_fits_are_not_refused(args, gpu, described, version):
    assert plan_args(args, gpu=gpu, version=version, model=described).ok


@pytest.mark.parametrize(
    ("name", "gpu", "changes", "refused", "passes", "code"),
    [
        ("llama-8b", "h100", {BACKEND: "trtllm_mha"}, "0.5.18", "0.5.19", "sglang-backend-gpu"),
        ("qwen3.5", "b200", {BACKEND: "flashinfer"}, "0.5.20", "0.5.21", "sglang-backend-model"),
        ("gemma4", "h100", {BACKEND: "fa3"}, "0.5.23", "1.0.1", "sglang-backend-model"),
        ("nemotron-h", "h100", {BACKEND: "triton"}, "0.5.18", "0.5.19", "sglang-backend-model"),
        ("olmo2", "rtx5090", {}, "0.5.23", "1.0.1", "sglang-backend-gpu"),
        ("deepseek-v2-lite", "b200", {BACKEND: "cutlass_mla"}, "0.5.20", "0.5.19", "sglang-backend-absent"),
        ("qwen3.5", "h200", {"kv_cache.block_size": 64}, "0.5.13", "0.5.14", "sglang-page-size"),
        ("llama-8b", "h100", {"kv_cache.offload": "8GiB"}, "0.5.14", "0.5.15", "sglang-offload-below-pool"),
        (
            "qwen3.5",
            "h200",
            {"model.rope_scaling": {"factor": 2}},
            "0.5.16",
            "0.5.17",
            "sglang-rope-multimodal",
        ),
        ("llama-8b", "h100", {ARGS: ["--disable-cuda-graph"]}, "1.0.1", "0.5.23", "sglang-flag-removed"),
        ("llama-8b", "h100", {ARGS: ["--context-length", "8k"]}, "0.5.9", "0.5.10", "sglang-count-suffix"),
        (
            "llama-8b",
            "b200",
            {ARGS: ["--kv-cache-dtype", "nvfp4"]},
            "0.5.9",
            "0.5.16",
            "sglang-cache-type-spelling",
        ),
    ],
)
def test_a_rule_ends_where_the_source_changed(name, gpu, changes, refused, passes, code):
    def errors(version):
        return codes(planned("sglang", changes, gpu=gpu, version=version, model=model(name)), "error")

    assert (errors(refused), errors(passes)) == ([code], [])


@pytest.mark.parametrize(
    ("name", "gpu", "changes", "code"),
    [
        ("smollm2", "v100", {}, "sglang-gpu-too-old"),
        ("deepseek-v2-lite", "a100", {"kv_cache.precision": "fp8"}, "sglang-triton-e4m3"),
        ("llama-8b", "h100", {BACKEND: "FLASH_ATTN"}, "sglang-backend-absent"),
        ("llama-8b", "h100", {"model.served_name": "llama:8b"}, "sglang-served-name"),
        (
            "gpt-oss",
            "h200",
            {"kv_cache.precision": "fp8", "kv_cache.scales": "/s.json"},
            "sglang-scales-file",
        ),
        ("llama-8b", "h100", {"backends.sglang.env.SGLANG_ENABLE_CP_V2": "1"}, "sglang-variable-removed"),
        ("smollm2", "rtx5090+l4", {"parallel.pipeline": 2, BACKEND: "trtllm_mha"}, "sglang-backend-gpu"),
        ("llama-8b", "h100+h200", {"parallel.tensor": 2}, "sglang-memory-unbalanced"),
    ],
)
def test_refusals(name, gpu, changes, code):
    assert codes(planned("sglang", changes, gpu=gpu, model=model(name)), "error") == [code]


@pytest.mark.parametrize("gpu", ["apple:64GiB", "amd", "none"])
@pytest.mark.parametrize("described", [UNKNOWN, model("llama-8b"), model("deepseek-v2-lite")])
def test_what_is_unknown_is_not_refused(gpu, described):
    changes = {
        "kv_cache.precision": "8bit",
        "kv_cache.size": "needed",
        "memory_fraction": 0.9,
        "context": "4k",
    }
    plan = planned("sglang", changes, gpu=gpu, model=described)
    assert plan.verdict == "unknown"
    assert int(plan.launch.argv[plan.launch.argv.index("--max-total-tokens") + 1]) > 4096


CHOICES = {
    BACKEND: [
        "fa3",
        "fa4",
        "flashinfer",
        "triton",
        "trtllm_mha",
        "trtllm_mla",
        "flashmla",
        "torch_native",
        "dsa",
        "aiter",
        "nope",
    ],
    "kv_cache.precision": [
        "8bit",
        "4bit",
        "auto",
        "fp8",
        "fp8_e5m2",
        "nvfp4",
        "fp4_mx_block16",
        "mxfp8",
        "int8",
        "q8_0",
    ],
    "kv_cache.block_size": [8, 48, 64, 512, 100_000],
    "kv_cache.prefix_caching": [False],
    "kv_cache.size": ["needed", "2MiB", "4GiB", "900GiB"],
    "kv_cache.offload": ["1GiB", "200GiB"],
    "kv_cache.scales": ["calculate", "/scales.json"],
    "chunked_prefill": ["off", 1000],
    "flash_attention": ["on", "off"],
    "memory_fraction": [0.01, 0.5, 1],
    "context": [1, "4k", "max", "model"],
    "concurrency": [4, 3000],
    "max_requests": [4, 5000],
    ARGS: [
        words.split()
        for words in (
            "--enable-deterministic-inference",
            "--prefill-attention-backend fa3 --decode-attention-backend trtllm_mha",
            "--mem-fraction-static 1.5",
            "--max-total-tokens 7 --max-mamba-cache-size 1",
            "--kv-cache-dtype fp8 --page-size 0",
            "--swa-full-tokens-ratio 0 --mamba-full-memory-ratio x --dtype float32",
            "--enable-hierarchical-cache --disable-radix-cache",
            "--attention-backend trtllm_mla --kv-cache-dtype bfloat16",
        )
    ],
}
GPUS = ["t4", "a100", "rtx3090", "l40s", "h100", "b200", "rtx5090", "dgxspark", "mi300x", "none"]


def random_plan(seed):
    dice = random.Random(seed)
    changes = {key: dice.choice(values) for key, values in CHOICES.items() if dice.random() < 0.3}
    described = dice.choice([UNKNOWN, *(sized(name, 4) for name in CONFIGS)])
    machine = dice.choice([*map(named_machine, GPUS), Machine(ram_bytes=64 * GIB, free_ram_bytes=60 * GIB)])
    version = dice.choice(["1.0.1", "1.0.1", f"0.5.{dice.randint(9, 23)}"])
    return planned("sglang", changes, gpu=machine, version=version, model=described)


def steps_to_a_pass(plan):
    steps = []
    while not plan.ok and len(steps) < 12:
        assert plan.launch.argv
        fixable = [error for error in plan.errors if error.set]
        assert fixable, (steps, plan.errors, plan.launch.argv)
        assert all(error.fix for error in plan.errors)
        steps.append(fixable[0].set)
        plan = make_plan(plan.profile.with_changes(steps[-1]), plan.backend, plan.facts)
    assert plan.ok, (steps, plan.errors, plan.launch.argv)
    return steps


@pytest.mark.parametrize("seeds", few_then_all(5, 100))
def test_the_fixes_lead_to_a_pass(seeds):
    assert sum(bool(steps_to_a_pass(random_plan(seed))) for seed in range(seeds)) > 0.3 * seeds
