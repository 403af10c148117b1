"""Seeded cases: engines, releases, machines, model families, keys and passed flags."""

import random
import shlex

from tests import corpus
from tests.planning.test_random_profiles import CHECKPOINTS, ENGINE_KEYS, KEYS, STRUCTURES, TYPES

_BUILDS = (5000, 5649, 6191, 6402, 6403, 6999, 7423, 7700, 7880, 8646, 8647, 9222, 9223, 10791, 10819, 10820)
RELEASES = {
    "vllm": ["0.10.2", *(f"0.{minor}.0" for minor in range(12, 38))],
    "sglang": ["0.5.3", *(f"0.5.{patch}" for patch in range(8, 24)), "1.0.0", "1.0.1", "1.0.2", "1.1.0"],
    "llamacpp": [
        *(f"b{number}" for number in sorted({build - before for build in _BUILDS for before in (0, 1)})),
        *(f"0.{minor}.0" for minor in range(1, 6)),
        *("1.0.0", "1.1.0"),
    ],
    "llamacpp-python": ["0.2.90", *(f"0.3.{patch}" for patch in (0, 8, *range(14, 24), *range(34, 40)))],
}
NEWEST = {"vllm": "0.35.0", "sglang": "1.0.1", "llamacpp": "1.0.0", "llamacpp-python": "0.3.38"}
MACHINES = """
    v100 t4 a100 a100 rtx3060 rtx3090 2xrtx3090 rtx4090 l40s h100 h100 8xh100 4xh200 b200 b200 8xb200 b300
    rtx5090 2xpro6000 dgxspark none none apple:64GiB 7900xtx 2xmi300x rtx4090+t4 rtx4090+7900xtx
"""
CONFIG_FAMILIES = """
    llama llama4 mistral ministral ministral3 mixtral qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe
    qwen3_vl qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3 gemma3n gemma4 gpt_oss phi phi3
    phimoe olmo olmo2 olmo3 olmoe granite granitemoe cohere cohere2 glm glm4 glm4_moe minimax_m2 mimo
    smollm3 starcoder2 stablelm internlm2 internlm3 seed_oss gpt2 gpt_neox gpt_bigcode opt apertus nemotron
    deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm_moe_dsa glm4_moe_lite minicpm3 nemotron_h novel
"""
GGUF_FAMILIES = """
    llama deci falcon gpt2 gptneox mpt baichuan starcoder starcoder2 refact bloom stablelm qwen qwen2 qwen2moe
    qwen2vl qwen3 qwen3moe qwen3vl qwen3vlmoe gemma phi2 phi3 phimoe plamo codeshell orion internlm2 minicpm
    minicpm3 xverse command-r dbrx olmo olmoe openelm arctic grok chatglm glm4 glm4moe bitnet jais jais2
    nemotron exaone granite granitemoe arcee seed_oss apertus mistral3 mistral4 smollm3 minimax-m2 dots1
    grovemoe ernie4_5 ernie4_5-moe hunyuan-moe hunyuan-dense hy_v3 bailingmoe bailingmoe2 deepseek deepseek2
    deepseek32 gemma2 gemma3 gemma3n gpt-oss plamo3 llama4 exaone4 smallthinker cohere2 olmo2 afmoe exaone-moe
    mellum muse-glimmer cohere2moe laguna gemma4 mimo2 step35 granite_swa qwen35 qwen35moe qwen3next mamba
    mamba2 jamba granitehybrid nemotron_h nemotron_h_moe plamo2 falcon-h1 kimi-linear novel
"""
ARGS = {
    "vllm": """
        --enforce-eager | -O0 | --dtype half | --dtype float32 | --max-model-len 64k | -tp 2 | --swap-space 4
        | --block-size 8 | --api-key k | --async-scheduling | --no-async-scheduling | --calculate-kv-scales
        | --attention-config.backend FLASHINFER | --attention-config.flash_attn_version 2 | --config c.yaml
        | --attention-config.use_trtllm_attention 0 | --cpu-offload-gb 4 | --data-parallel-size 2
        | --data-parallel-size 4 --data-parallel-size-local 1 | --decode-context-parallel-size 2
        | --disable-log-requests | --disable-log-stats | --disable-sliding-window | --enable-lora
        | --no-enable-extensible-kv-cache | --hf-overrides {} | --kv-cache-dtype fp8_e4m3
        | --kv-cache-dtype float16 | --kv-cache-dtype bfloat16 | --kv-cache-dtype bf16
        | --kv-transfer-config {} | --language-model-only | --mamba-cache-dtype float32
        | --mamba-cache-mode all | --quantization fp8 | --mamba-ssm-cache-dtype float16
        | --max-num-batched-tokens 256 | --num-gpu-blocks-override 900 | --performance-mode throughput
        | --prefix-cache-retention-interval 0 | --prefix-match-unit 16 | --shutdown-timeout 5
        | --speculative-config {} | --spec-model a/b | --offload-group-size 4 | --limit-mm-per-prompt {}
        | --trust-remote-code | --kv-cache-dtype-skip-layers 0 | --no-such-flag
    """,
    "sglang": """
        --mem-fraction-static 0.1 | --mem-fraction-static 0.97 | --max-total-tokens 100
        | --max-total-tokens 90k | --tp 2 | --disable-cuda-graph | --api-key k | --attn-dp-size 2
        | --dp-size 2 --enable-dp-attention | --dp-size 4 | --ep-size 2 | --base-gpu-id 1 | --config c.yaml
        | --cpu-offload-gb 4 | --dcp-size 2 | --cuda-graph-max-bs 8 | --cuda-graph-max-bs-decode 8
        | --decode-attention-backend trtllm_mha | --prefill-attention-backend fa4
        | --prefill-attention-backend flashinfer | --device cpu | --disable-decode-cuda-graph
        | --disable-prefill-cuda-graph | --disable-overlap-schedule | --disaggregation-mode decode
        | --dtype float32 | --dtype half | --enable-deterministic-inference | --enable-hierarchical-cache
        | --enable-hierarchical-cache --hicache-ratio 100 | --enable-lora | --enable-multimodal
        | --language-only | --kv-cache-dtype bfloat16 | --kv-cache-dtype fp8 | --mamba-full-memory-ratio 0.3
        | --mamba-radix-cache-strategy no_buffer | --mamba-ssm-dtype bfloat16
        | --mamba-scheduler-strategy extra_buffer | --mamba-track-interval 96 | --max-mamba-cache-size 4
        | --quantization fp8 | --speculative-algorithm EAGLE | --swa-full-tokens-ratio 0.1
        | --context-length 8k | --offload-group-size 4 | --trust-remote-code | --no-such-flag
    """,
    "llamacpp": """
        -c 65536 -np 4 | -fa | -fa off | -nkvo | --no-mmap --mlock | -ctv q4_0 | -ub 2048 | -b 256 | -np 100
        | --cache-reuse 256 | --cpu-moe | --n-cpu-moe 4 | -ot exps=CPU | --device CUDA0 | --kv-unified
        | --split-mode none --main-gpu 1 | --split-mode tensor | --split-mode row | --tensor-split 3,1
        | -ngl 99 | --mmproj p.gguf | --model-draft d.gguf | --lora a.gguf | --override-kv a.b=int:1
        | --swa-full | --jinja | --cache-ram 1024 | --fit on | --no-such-flag
    """,
    "llamacpp-python": """
        --type_k 4 | --n_ctx 999999 | --flash_attn false | --logits_all true | --offload_kqv false
        | --n_batch 64 | --split_mode 0 --main_gpu 1 | --split_mode 3 | --tensor_split 3 1 | --use_mlock true
        | --lora_path a | --config_file c.json | --rpc_servers a:1 | --chat_format chatml
    """,
}
ATTENTION = {
    "vllm": """
        FLASH_ATTN FLASHINFER TRITON_ATTN FLEX_ATTENTION TURBOQUANT FLASHMLA TRITON_MLA CUTLASS_MLA
        FLASHINFER_MLA FLASH_ATTN_MLA FLASHMLA_SPARSE FLASHINFER_MLA_SPARSE ROCM_ATTN novel
    """,
    "sglang": """
        triton torch_native flex_attention fa3 fa4 flashinfer flashmla trtllm_mla trtllm_mha aiter cutlass_mla
        dsa nsa cutedsl_mla minicpm_flashattn qsa tokenspeed_mla mlu dsv4 hpc_ops novel
    """,
}
VARIABLES = {
    "vllm": "VLLM_ATTENTION_BACKEND VLLM_FLASH_ATTN_VERSION VLLM_USE_TRTLLM_ATTENTION VLLM_USE_V1 "
    "VLLM_CPU_KVCACHE_SPACE VLLM_API_KEY CUDA_VISIBLE_DEVICES",
    "sglang": "SGLANG_MAMBA_SSM_DTYPE SGLANG_ENABLE_CP_V2 SGLANG_USE_CPU_ENGINE CUDA_VISIBLE_DEVICES",
    "llamacpp": "LLAMA_ARG_CTX_SIZE LLAMA_API_KEY LLAMA_ATTN_ROT_DISABLE CUDA_VISIBLE_DEVICES",
    "llamacpp-python": "HOST n_ctx API_KEY",
}
_LLAMA_TRAITS = (
    {},
    {"cuda_pairs": "all-quants"},
    {"cuda_pairs": "any", "native_pairs": ["f16-f16", "q8_0-q8_0"]},
    {"cuda_pairs": "equal", "cache_types": ["f16", "q8_0"], "absent_architectures": ["qwen35", "gemma4"]},
    {"user_config": ["ctx-size"], "system_config": ["threads"]},
)
_MORE_KEYS = {
    "server.host": ["0.0.0.0"],
    "model.revision": ["v2"],
    "model.served_name": ["a:b"],
    "kv_cache.offload": [0, "1GiB", "40GiB", "500GiB"],
}


def plan_case(engine, seed, release=None):
    chance = random.Random(f"{engine} {seed}")
    case = {
        "name": f"{engine}-{seed}",
        "engine": engine,
        "release": chance.choice([*RELEASES[engine], *[NEWEST[engine]] * 6]),
        "gpu": chance.choice(MACHINES.split()),
        "model": _model(engine, seed, chance),
        "set": _changes(engine, chance),
    }
    optional = {
        "free": (0.1, 0.6),
        "ram_gib": (0.5, chance.choice([32, 128])),
        "driver_cuda": (0.1, 12),
        "build": (0.25, _build(engine, case["gpu"], chance)),
        "environment": (0.1, chance.sample(VARIABLES[engine].split(), 2)),
        "gguf": (0.1, "org/model-GGUF:Q4_K_M"),
    }
    case |= {key: value for key, (share, value) in optional.items() if chance.random() < share}
    return case | {"release": release} if release else case


def _changes(engine, chance):
    density, own = chance.choice([0.03, 0.08, 0.2]), f"backends.{engine}"
    changes = {
        key: chance.choice(each) for key, each in (KEYS | _MORE_KEYS).items() if chance.random() < density
    }
    if chance.random() < 0.6:
        changes["kv_cache.precision"] = chance.choice(TYPES)
    if engine in ATTENTION and chance.random() < 0.25:
        changes[f"{own}.attention_backend"] = chance.choice(ATTENTION[engine].split())
    if chance.random() < 0.45:
        flags = chance.sample(
            [*ARGS[engine].split("|"), *ENGINE_KEYS[engine]["args"]], chance.choice([1, 1, 2])
        )
        changes[f"{own}.args"] = " ".join(flags).split()
    if chance.random() < 0.08:
        changes[f"{own}.env.{chance.choice(VARIABLES[engine].split())}"] = chance.choice(["1", "FLASHINFER"])
    return changes


def _build(engine, gpu, chance):
    usual = {"none": "cpu", "apple:64GiB": "metal", "7900xtx": "rocm", "2xmi300x": "rocm"}.get(gpu, "cuda")
    others = ["cuda", "rocm", "cpu", *["vulkan"] * ("llama" in engine)]
    build = {"accelerator": chance.choice([usual] * 8 + others), "release_is_known": chance.random() < 0.9}
    if build["accelerator"] == "cuda":
        build["cuda"] = chance.choice([12, 13])
    if "llama" in engine:
        build["traits"] = chance.choice(_LLAMA_TRAITS)
    elif engine == "vllm" and build["accelerator"] == "cpu":
        build["traits"] = {"avx512": chance.random() < 0.5}
    return build


def _model(engine, seed, chance):
    if seed % 4 == 3:
        return {"shape": _shape(chance)}
    families = (GGUF_FAMILIES if "llama" in engine else CONFIG_FAMILIES).split()
    if "llama" in engine:
        return {"header": _header(families[(seed - seed // 4) % len(families)], chance)}
    if seed % 4 == 0:
        return {"config": _config(families[seed // 4 % len(families)], chance)}
    return {"name": chance.choice(sorted(corpus.model_figures()))}


def _shape(chance):
    shape = {"layers": chance.choice([16, 32]), "attention_heads": chance.choice([16, 24, 64]), "kv_heads": 8}
    shape |= {"head_dim": chance.choice([40, 64, 80, 128, 128, 192, 256, 512]), "max_context": 131072}
    shape |= {"weights": chance.choice(["1GiB", "6GiB", "6GiB", "15GiB", "60GiB", None])}
    shape |= chance.choice([{}, {"hidden_size": 4096, "ffn_size": 14336, "vocab_size": 128256}])
    return shape | chance.choice(STRUCTURES) | chance.choice(CHECKPOINTS)


def _config(family, chance):
    config = {"model_type": family, "num_hidden_layers": 12, "hidden_size": 2048, "intermediate_size": 8192}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 100_000}
    config |= {"max_position_embeddings": 65536, "torch_dtype": chance.choice(["bfloat16"] * 3 + ["float32"])}
    config |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    config |= {"hybrid_override_pattern": "M-M*" * 3, "mamba_num_heads": 64, "mamba_head_dim": 64}
    config |= {"ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    cache_scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    extras = (
        (0.6, {"sliding_window": 1024}),
        (0.3, {"num_experts": 16, "moe_intermediate_size": 512, "num_experts_per_tok": 2}),
        (0.25, {"vision_config": {"num_hidden_layers": 24, "hidden_size": 1024}}),
        (0.15, {"quantization_config": cache_scheme}),
        (0.3, {"index_topk": 2048, "index_head_dim": 128}),
    )
    return config | {
        key: value for share, keys in extras if chance.random() < share for key, value in keys.items()
    }


def _header(family, chance):
    layers, size = chance.choice([24, 24, 64]), chance.choice([64, 80, 128, 128, 256])
    keys = {"block_count": layers, "context_length": 65536, "embedding_length": 2048, "vocab_size": 100_000}
    keys |= {"feed_forward_length": 8192, "attention.head_count": 16, "attention.sliding_window": 1024}
    keys |= {"attention.head_count_kv": chance.choice([4, 4, [0, 0, 0, 4] * (layers // 4)])}
    keys |= {
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.indexer.key_length": 128,
    }
    keys |= {"ssm.inner_size": 4096, "ssm.state_size": 128, "ssm.conv_kernel": 4, "kda.head_dim": 128}
    extras = (
        (0.3, {"expert_count": 64, "expert_used_count": 4, "expert_feed_forward_length": 512}),
        (0.3, {"attention.sliding_window_pattern": [True, False] * (layers // 2)}),
        (0.1, {"attention.key_length_mla": 192, "attention.kv_lora_rank": 512, "rope.dimension_count": 64}),
        (0.1, {"nextn_predict_layers": 1}),
    )
    keys |= {key: value for share, more in extras if chance.random() < share for key, value in more.items()}
    each = chance.choice([40, 40, 200, 3000]) * 2**20
    parts = (
        {"token_embd": 2**27}
        | {f"blk.{at}": each for at in range(layers)}
        | chance.choice([{}, {"output": 2**28}])
    )
    metadata = {"general.architecture": family} | {f"{family}.{key}": value for key, value in keys.items()}
    return {"metadata": metadata, "part_bytes": parts}


def command_cases():
    """Exports, imports and the other commands whose text rests on the engines' packages."""
    shipped = ("agents-sglang", "deepseek-v2-lite", "gpt-oss-20b", "llama8b-fp8", "qwen32b-24gb")
    starts = {
        "vllm": "vllm serve org/model",
        "sglang": "python -m sglang.launch_server --model-path org/model",
        "llamacpp": "llama-server -hf org/model:Q4_K_M",
        "llamacpp-python": "python -m llama_cpp.server --model /models/model.gguf",
    }
    commands = [("schema", "")]
    for engine, releases in RELEASES.items():
        newest = f"--backend {engine} --engine-version {NEWEST[engine]}"
        commands += [(f"check --json --gpu {gpu} {newest}", "") for gpu in ("t4", "rtx3090", "h100", "b200")]
        commands += [
            (f"render {name} --force --format {form} --gpu 2xh100 {newest}", "")
            for name in (shipped[-1:] if "llama" in engine else shipped)
            for form in ("shell", "docker", "compose", "k8s")
        ]
        commands += [
            ("import -", f"{starts[engine]} {' '.join(flags.split())}") for flags in ARGS[engine].split("|")
        ]
        for release in releases:
            wanted = f"--backend {engine} --engine-version {release}"
            commands += [(f"import - --engine-version {release}", starts[engine])]
            commands += [
                (f"render qwen32b-24gb --force --format docker --gpu {gpu} {wanted}", "")
                for gpu in ("mi300x", "none")
            ]
    return [
        {"name": f"command-{number}", "argv": shlex.split(words), "stdin": stdin}
        for number, (words, stdin) in enumerate(commands)
    ]
