"""Failures and successes that people reported in public, retold as profiles.

Where a report names no release or GPU, one is taken that fits its date and its words.
"""

import pytest

from kvserve.core.units import GIB
from tests import support
from tests.vllm import cases
from tests.vllm.cases import FORCED, GEMMA_4, GPT_OSS, HYBRID, NEMOTRON, SPARSE, UNKNOWN, command, machine

LLAMA = support.LLAMA_8B
INT4_HYBRID = HYBRID | {"weights": "17.7GiB", "quantization": "auto-round"}
CODER_480B = {
    "layers": 62,
    "attention_heads": 96,
    "kv_heads": 8,
    "head_dim": 128,
    "experts": 160,
    "weights": "449GiB",
}
SCOUT = {
    "layers": 48,
    "attention_heads": 40,
    "kv_heads": 8,
    "head_dim": 128,
    "weights": "202GiB",
    "experts": 16,
    "max_context": 10485760,
    "groups": [{"layers": " ".join(f"{at}-{at + 2}" for at in range(0, 48, 4)), "attention_chunk": 8192}],
}
FP8, E5M2 = "--kv-cache-dtype fp8", "--kv-cache-dtype fp8_e5m2"

# The report, what was typed, the error or warning, and the facts.
FAILURES = {
    "vllm PR 35720": (
        f"--max-model-len 4096 {FP8}",
        "vllm-fp8-needs-sm89",
        {"gpu": "v100", "version": "0.16.0"},
    ),
    "vllm issue 26431": (
        f"-tp 2 {FP8}",
        "vllm-fp8-needs-sm89",
        {
            "gpu": "2x3090",
            "version": "0.13.0",
            "model": UNKNOWN,
            "changes": {"backends.vllm.env": {"VLLM_ATTENTION_BACKEND": "TRITON_ATTN"}},
        },
    ),
    "1Cat-vLLM PR 613": (
        "--kv-cache-dtype auto",
        "vllm-fp8-needs-sm89",
        {
            "gpu": "t4",
            "shape": LLAMA | {"weights": "5GiB", "quantization": "modelopt", "checkpoint_kv": "fp8"},
        },
    ),
    "vllm issue 8409": (
        E5M2,
        "vllm-e5m2-fp8-checkpoint",
        {"gpu": "l40s", "shape": LLAMA | {"quantization": "fp8"}},
    ),
    "vllm issue 39137": (
        E5M2,
        "vllm-e5m2-fp8-checkpoint",
        {"gpu": "l40s", "version": "0.19.0", "shape": GEMMA_4 | {"quantization": "compressed-tensors"}},
    ),
    "recipes issue 565": (
        "-tp 8 --max-model-len 307200 --kv-cache-dtype fp8_e4m3",
        "vllm-no-attention-backend",
        {"gpu": "8xh200", "version": "0.23.0", "shape": SPARSE},
    ),
    "vllm issue 48286": ("--block-size 16", "vllm-block-size", {"version": "0.24.0", "shape": SPARSE}),
    "vllm issue 40153": (
        "--max-model-len 8192 --attention-backend FLASHINFER",
        "vllm-forced-backend",
        {"gpu": "pro6000", "version": "0.19.0", "shape": GPT_OSS},
    ),
    "recipes PR 12": (
        "-dp 8 --enable-expert-parallel --max-model-len 262144",
        "does-not-fit",
        {"gpu": "8xh20", "version": "0.13.0", "shape": CODER_480B},
    ),
    "vllm issue 19407": (
        "-tp 8 --max-model-len 10485760",
        "does-not-fit",
        {"gpu": "8xh100", "version": "0.13.0", "shape": SCOUT},
    ),
    "vllm PR 46778": (
        "--max-model-len 262144 --enable-prefix-caching --mamba-cache-mode align",
        "vllm-recurrent-prefix-caching",
        {"gpu": "5090", "version": "0.27.0", "shape": HYBRID | {"weights": "18.19GiB"}},
    ),
    "vllm issue 23192": (
        "-tp 8",
        "vllm-fraction-above-free",
        {"gpu": machine("8xh100", free_bytes=round(5.31 * GIB)), "version": "0.13.0"},
    ),
    "model-runner PR 414": (
        "",
        "vllm-fraction-above-free",
        {
            "gpu": machine("3070", total_bytes=8 * GIB, free_bytes=7 * GIB),
            "version": "0.13.0",
            "model": UNKNOWN,
        },
    ),
    "recipes PR 632": (
        "--max-model-len 131072 --max-num-seqs 4",
        "vllm-fraction-above-free",
        {"gpu": "spark", "version": "0.25.0", "shape": NEMOTRON},
    ),
    "vllm issue 46307": (
        "--gpu-memory-utilization 0.70",
        "unified-memory",
        {"gpu": "spark", "version": "0.23.0", "shape": GEMMA_4},
    ),
    "vllm issue 4232": (
        "-tp 6",
        "tensor-parallel-heads",
        {"gpu": "6xt4", "version": "0.13.0", "shape": cases.AWQ},
    ),
    "vllm issue 42587": ("--kv-cache-dtype bfloat16", "vllm-cache-type-name", {"version": "0.14.1"}),
    "vllm issue 50292": (
        "",
        "vllm-variable",
        {"version": "0.26.0", "changes": {"backends.vllm.env": {"VLLM_ATTENTION_BACKEND": "FLASHINFER"}}},
    ),
    "unsloth-zoo issue 1210": ("--swap-space 6", "vllm-flag-absent", {"version": "0.18.0"}),
    "Qwen3 issue 840": (
        FP8,
        "vllm-fp8-unscaled",
        {"gpu": "4090", "shape": LLAMA | {"family": "qwen2", "weights": "5GiB"}},
    ),
    "vllm PR 37565": (
        f"{FP8} --calculate-kv-scales",
        "vllm-calculated-scales-recurrent",
        {"version": "0.17.0", "shape": HYBRID},
    ),
    "vllm PR 37565, once merged": (
        f"{FP8} --calculate-kv-scales",
        "vllm-setting-ignored",
        {"version": "0.19.0", "shape": HYBRID},
    ),
}
ONLY_WARNED = {"vllm issue 46307", "vllm issue 50292", "Qwen3 issue 840", "vllm PR 37565, once merged"}

SUCCESSES = {
    "club-3090, one card": (
        "--dtype float16 --max-model-len 32768 --gpu-memory-utilization 0.92 --max-num-seqs 1 "
        "--kv-cache-dtype fp8_e4m3 --enable-prefix-caching",
        {"gpu": "3090", "version": "0.27.1", "shape": INT4_HYBRID},
    ),
    "club-3090 issue 295": (
        f"--dtype float16 -tp 2 --max-model-len 262144 --max-num-seqs 2 {E5M2} --enable-prefix-caching",
        {"gpu": "2x3090", "version": "0.22.0", "shape": INT4_HYBRID},
    ),
    "club-3090 issue 612": (
        f"--max-model-len 131072 --max-num-seqs 1 --max-num-batched-tokens 8192 "
        f"{FP8} --enable-prefix-caching",
        {
            "gpu": "5090",
            "version": "0.24.0",
            "shape": cases.gated_delta(40, 16, 2, 32, weights="21GiB", quantization="modelopt"),
        },
    ),
    "vllm PR 42569": (
        f"--attention-backend FLASH_ATTN {FP8} --max-model-len 8192",
        {"gpu": "b200", "version": "0.27.0", "shape": NEMOTRON},
    ),
    "demo_env_l4": (
        "--max-model-len 32000 --gpu-memory-utilization 0.92 --max-num-seqs 128",
        {"gpu": "l4", "version": "0.13.0"},
    ),
}


@pytest.mark.parametrize("report", FAILURES)
def test_a_reported_failure_is_foreseen(report):
    words, cause, facts = FAILURES[report]
    plan = command(words, **facts)
    assert cause in (cases.warnings(plan) if report in ONLY_WARNED else support.codes(plan)), plan.findings
    assert plan.ok == (report in ONLY_WARNED), plan.findings


@pytest.mark.parametrize("report", SUCCESSES)
def test_a_reported_success_is_not_refused(report):
    words, facts = SUCCESSES[report]
    assert command(words, **facts).errors == ()


def test_the_profile_spells_types_so_that_two_of_the_failures_go_away():
    sparse = cases.plan({"kv_cache.precision": "fp8_e4m3"}, gpu="h200", version="0.23.0", shape=SPARSE)
    plain = cases.plan({"kv_cache.precision": "bf16"}, version="0.14.1")
    assert [(plan.ok, support.flag_value(plan, "--kv-cache-dtype")) for plan in (sparse, plain)] == [
        (True, "fp8"),
        (True, "auto"),
    ]


def test_the_default_context_is_not_the_models_ten_million():
    plan = cases.plan({"parallel.tensor": 8}, gpu="8xh100", shape=SCOUT)
    assert (plan.ok, support.flag_value(plan, "--max-model-len")) == (True, "32768")


def test_a_retired_variable_is_moved_to_its_key():
    words, _, facts = FAILURES["vllm issue 50292"]
    (finding,) = (each for each in command(words, **facts).findings if each.code == "vllm-variable")
    assert finding.set == {"backends.vllm.env.VLLM_ATTENTION_BACKEND": None, FORCED: "FLASHINFER"}
