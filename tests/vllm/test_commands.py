"""Rendered commands, judged by vLLM 0.35 itself and by what older releases' parsers were recorded to take."""

import json
import re
from pathlib import Path

import pytest

from kvserve.backends.vllm.cache_types import type_names
from kvserve.model.config import describe_config
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from tests import support
from tests.vllm import cases
from tests.vllm.cases import FORCED, VLLM
from tests.vllm.real_parser import LLAMA_8B_CONFIG, validate

RECORDED = json.loads((Path(__file__).parent / "recordings/flags.json").read_text())
"""The flags that kvserve can write, as each release's real parser lists them."""
PROFILES = sorted(
    path for path in (support.ROOT / "profiles").glob("*.yaml") if load_profile(path).options().model.hf
)


def config(family, architecture, layers, heads, kv_heads, hidden, ffn, vocabulary, limit, **more):
    return {
        "model_type": family,
        "architectures": [f"{architecture}ForCausalLM"],
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "vocab_size": vocabulary,
        "max_position_embeddings": limit,
        "rope_theta": 1e6,
        **more,
    }


QWEN = config("qwen3", "Qwen3", 36, 32, 8, 4096, 12288, 151936, 40960, head_dim=128)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
CONFIGS = {
    "meta-llama/Llama-3.1-8B-Instruct": LLAMA_8B_CONFIG,
    "HuggingFaceTB/SmolLM2-135M-Instruct": config("llama", "Llama", 30, 9, 3, 576, 1536, 49152, 8192),
    "Qwen/Qwen3-8B": QWEN,
    "Qwen/Qwen2.5-32B-Instruct-AWQ": config(
        *("qwen2", "Qwen2", 64, 40, 8, 5120, 27648, 152064, 32768),
        torch_dtype="float16",
        quantization_config={
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "zero_point": True,
            "version": "gemm",
        },
    ),
    "openai/gpt-oss-20b": config(
        *("gpt_oss", "GptOss", 24, 64, 8, 2880, 2880, 201088, 131072),
        head_dim=64,
        sliding_window=128,
        num_local_experts=32,
        num_experts_per_tok=4,
        quantization_config={"quant_method": "mxfp4"},
    ),
    "deepseek-ai/DeepSeek-V2-Lite-Chat": config(
        *("deepseek_v2", "DeepseekV2", 27, 16, 16, 2048, 10944, 102400, 163840),
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        n_routed_experts=64,
        num_experts_per_tok=6,
        moe_intermediate_size=1408,
    ),
    "own/yarn": QWEN | {"rope_scaling": YARN},
    # The image model's own class needs torchvision; the nested config is what matters here.
    "own/wrapper": {
        "model_type": "qwen3_vl",
        "architectures": ["Qwen3ForCausalLM"],
        "text_config": QWEN
        | {
            "model_type": "qwen3_vl_text",
            "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
        },
        "vision_config": {"depth": 2},
    },
}
MLA = "deepseek-ai/DeepSeek-V2-Lite-Chat"
CONFIGS["own/mtp"] = CONFIGS[MLA] | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_nextn_predict_layers": 1,
}
SCALED = {"model.rope_scaling": {"factor": 4, "original_context": 32768}, "context": "128k"}

# Profile keys, and what vLLM must make of them.
SPREAD = [
    (
        {},
        {"cache_dtype": "auto", "context": 32768, "prefix_caching": True, "host": "127.0.0.1", "port": 8000},
    ),
    (
        {"model.served_name": "a b", "server": {"host": "::1", "port": 9}},
        {"served_name": "a b", "host": "::1", "port": 9},
    ),
    ({"model.revision": "v2", "context": 5000, "memory_fraction": 0.85}, {"context": 5000, "fraction": 0.85}),
    (
        {"kv_cache.prefix_caching": False, "kv_cache.full_window": True},
        {"prefix_caching": False, "full_window": True},
    ),
    ({"kv_cache.size": "8GiB", "kv_cache.block_size": 32}, {"cache_bytes": 8 * 2**30, "block_size": 32}),
    ({"kv_cache.size": "needed", "context": "4k"}, {"cache_bytes": 65 * 64 * 147456}),
    ({"kv_cache.offload": "1536MiB"}, {"offload_gib": 1.5}),
    (
        {"kv_cache": {"precision": "fp8", "skip_layers": [0, 35], "scales": "calculate"}},
        {"skip_layers": ["0", "35"]},
    ),
    ({"kv_cache.precision": "4bit"}, {"cache_dtype": "nvfp4"}),
    ({"kv_cache": {"k": "q8_0", "v": "q4_0"}}, {"cache_dtype": "fp8"}),
    (
        {"kv_cache.precision": "f16", "flash_attention": "on"},
        {"cache_dtype": "auto", "attention_backend": None},
    ),
    ({"kv_cache.precision": "turboquant_k8v4"}, {"skip_layers": ["0", "1", "34", "35"]}),
    ({"chunked_prefill": "off"}, {"chunked_prefill": False, "batched_tokens": 32768}),
    ({"chunked_prefill": 512}, {"chunked_prefill": True, "batched_tokens": 512, "max_requests": 512}),
    ({"max_requests": 9000}, {"max_requests": 9000, "batched_tokens": 9000}),
    ({"concurrency": 1100, "context": 128}, {"max_requests": 1100}),
    ({FORCED: "flashinfer"}, {"attention_backend": "FLASHINFER"}),
    ({"parallel": {"tensor": 2, "pipeline": 2}}, {"tensor": 2, "pipeline": 2}),
    ({"parallel": {"tensor": 4, "pipeline": 2, "nodes": 2}}, {"nodes": 2}),
    (
        {"model.hf": MLA, "parallel": {"tensor": 2, "data": 2, "expert": True, "context": 2}},
        {"tensor": 2, "data": 2, "expert": True, "shards": 2},
    ),
    ({"speculation": {"method": "ngram", "tokens": 4}}, {"speculation": ["ngram", 4]}),
    ({"model.hf": "own/mtp", "speculation.method": "mtp"}, {"speculation": ["mtp", 1]}),
    ({"model.adapters": {"sql": "own/sql"}}, {"adapters": ["sql"], "rank": 64}),
    ({"model.vision": "off"}, {"text_only": True}),
    (SCALED, {"context": 131072, "rope": YARN | {"rope_theta": 1e6}}),
    (
        {"model.rope_scaling": {"type": "linear", "factor": 2}, "context": "model"},
        {"context": 81920, "rope": {"rope_type": "linear", "factor": 2, "rope_theta": 1e6}},
    ),
    ({"model.hf": "own/yarn", "context": "model"}, {"context": 131072, "rope": YARN | {"rope_theta": 1e6}}),
    (
        {"model.hf": "own/wrapper", **SCALED},
        {"context": 131072, "rope": YARN | {"rope_theta": 1e6, "mrope_section": [24, 20, 20]}},
    ),
]
# What kvserve refuses before the selector, vLLM's validation must refuse too.
REFUSED = [
    ("--kv-cache-dtype float16", "is incompatible with"),
    ("--kv-cache-dtype int8", "Invalid kv_cache_dtype"),
    ("--max-model-len 50000", "greater than the derived"),
    ("--max-num-batched-tokens 16 --max-num-seqs 64", "must be greater than or equal"),
    ("--no-enable-chunked-prefill --max-num-batched-tokens 2048", "smaller than max_model_len"),
    ("--attention-backend FLASH_INFER", "FLASH_INFER"),
    ("--swap-space 4", "unrecognized"),
    ("--dtype nope", "nope"),
    ("--quantization nope", "Unknown quantization method"),
    ("--enable-auto-tool-choice", "requires --tool-call-parser"),
    ("--enable-lora --max-lora-rank 48", "48"),
    ("--enable-lora --max-loras 4 --max-cpu-loras 2", "max_cpu_loras"),
    ("--enable-expert-parallel", "Number of experts"),
    ("-tp 2 -dcp 2", "Decode context parallelism"),
    ('--speculative-config {"method":"ngram"}', "num_speculative_tokens"),
]


def shipped(path, version=None):
    meant = re.search(r"(?m)^# Meant for: --gpu (\S+)", path.read_text())
    profile = load_profile(path, {"backend": "vllm"})
    return make_plan(
        profile, VLLM, support.facts_for(profile, "vllm", meant[1] if meant else "none", version)
    )


def spread(changes, version=None):
    changes = {"model.hf": "Qwen/Qwen3-8B", **changes}
    plan = cases.plan(
        changes, gpu="4xh100", version=version, model=describe_config(CONFIGS[changes["model.hf"]])
    )
    return cases.with_companions(plan, {"r": 48}) if "model.adapters" in changes else plan


@pytest.fixture(scope="module")
def judged():
    """Every plan with vLLM's answer, from one start of vLLM."""
    plans = {path.stem: shipped(path) for path in PROFILES}
    plans |= {at: spread(changes) for at, (changes, _) in enumerate(SPREAD)}
    plans |= {words: spread({cases.ARGS: words.split()}) for words, _ in REFUSED}
    capabilities = [
        next((gpu.capability_text for gpu in plan.decision.request.gpus), "9.0") for plan in plans.values()
    ]
    results = validate([list(plan.launch.argv[2:]) for plan in plans.values()], capabilities, CONFIGS)
    return dict(zip(plans, zip(plans.values(), results, strict=True), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", [path.stem for path in PROFILES])
def test_vllm_takes_every_shipped_profile(judged, name):
    plan, result = judged[name]
    assert (plan.errors, result.error) == ((), None)
    assert plan.launch.argv[2] in CONFIGS
    assert (result.config["context"], result.config["prefix_caching"]) == (plan.settings.context, True)


@pytest.mark.slow
@pytest.mark.parametrize("at", range(len(SPREAD)))
def test_vllm_understands_each_key_as_it_was_meant(judged, at):
    (plan, result), expected = judged[at], SPREAD[at][1]
    assert (plan.errors, result.error) == ((), None)
    assert {key: result.config[key] for key in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize(("words", "complaint"), REFUSED)
def test_vllm_refuses_what_kvserve_refuses(judged, words, complaint):
    plan, result = judged[words]
    assert not plan.ok
    assert complaint in result.error


@pytest.mark.sampled(1)
@pytest.mark.parametrize("version", RECORDED)
def test_each_release_has_the_flags_and_values_that_are_written_for_it(version):
    plans = [shipped(path, version) for path in PROFILES] + [
        spread(changes, version) for changes, _ in SPREAD
    ]
    written = set()
    for plan in plans:
        words = plan.launch.argv[3:]
        starts = [at for at, word in enumerate(words) if word.startswith("--")]
        for start, end in zip(starts, [*starts[1:], len(words)], strict=True):
            known, values = RECORDED[version][words[start]], words[start + 1 : end]
            assert (
                len(values) >= 1 if known["nargs"] in ("+", "*") else len(values) == (known["nargs"] != 0)
            ), words
            assert set(values) <= set(map(str, known.get("choices", values))), words
            written.add(words[start])
    rows = (row for row in VLLM.table if plans[0].facts.engine.release in row.releases)
    assert written == {row.name for row in rows if not row.note.startswith("Never written")}


@pytest.mark.parametrize("version", RECORDED)
def test_the_cache_types_are_those_of_the_release(version):
    request = cases.plan(version=version).decision.request
    assert set(type_names(request)) == set(RECORDED[version]["--kv-cache-dtype"]["choices"])


def test_the_24gb_profile_says_what_it_substituted_on_an_h100():
    profile = load_profile(support.ROOT / "profiles/qwen32b-24gb.yaml", {"backend": "vllm"})
    plan = make_plan(profile, VLLM, support.facts_for(profile, "vllm", "h100"))
    assert (plan.verdict, cases.warnings(plan)) == ("yes", ["cache-type-substituted"])
    # FP8 would crash here: the checkpoint is float16.
    assert support.flag_value(plan, "--kv-cache-dtype") == "int8_per_token_head"
