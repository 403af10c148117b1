"""The least of a config.json that SGLang resolves, with the figures of well-known architectures."""

import json


def _config(architecture, family, layers, hidden, ffn, heads, kv_heads, limit, vocabulary, **more):
    return {
        "architectures": [architecture],
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": limit,
        "vocab_size": vocabulary,
        "dtype": "bfloat16",
        **more,
    }


def _kinds(layers, full_every, other="sliding_attention"):
    return [other if (index + 1) % full_every else "full_attention" for index in range(layers)]


def _with_vision(text, **vision):
    family = text["model_type"].removesuffix("_text")
    inner = {key: value for key, value in text.items() if key != "architectures"}
    outer = {"architectures": text["architectures"], "model_type": family}
    return outer | {"text_config": inner, "vision_config": vision}


_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_V3 = _LATENT | {"q_lora_rank": 1536, "n_routed_experts": 256, "n_shared_experts": 1}
_V3 |= {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3}
_V2_LITE = _LATENT | {"q_lora_rank": None, "n_routed_experts": 64, "n_shared_experts": 2}
_V2_LITE |= {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
_SINKS = {"head_dim": 64, "sliding_window": 128, "layer_types": _kinds(24, 2)}
_SINKS |= {"num_local_experts": 32, "num_experts_per_tok": 4}
_DELTA = {"head_dim": 256, "full_attention_interval": 4, "layer_types": _kinds(64, 4, "linear_attention")}
_DELTA |= {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "mamba_ssm_dtype": "float32"}
_GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
_GEMMA4 |= {"sliding_window": 1024, "layer_types": _kinds(30, 6)}
_GEMMA3 = {"head_dim": 256, "sliding_window": 1024, "layer_types": _kinds(48, 6)}
_MAMBA = {"hybrid_override_pattern": "M-M*" * 6, "head_dim": 128, "mamba_num_heads": 128, "n_groups": 8}
_MAMBA |= {"mamba_head_dim": 64, "ssm_state_size": 128, "conv_kernel": 4}

CONFIGS = {
    "smollm2": _config("LlamaForCausalLM", "llama", 30, 576, 1536, 9, 3, 8192, 49152),
    "llama-8b": _config("LlamaForCausalLM", "llama", 32, 4096, 14336, 32, 8, 131072, 128256),
    "head-96": _config("Phi3ForCausalLM", "phi3", 32, 3072, 8192, 32, 32, 131072, 32064),
    "qwen3-8b": _config("Qwen3ForCausalLM", "qwen3", 36, 4096, 12288, 32, 8, 40960, 151936, head_dim=128),
    "qwen-32b": _config("Qwen2ForCausalLM", "qwen2", 64, 5120, 27648, 40, 8, 32768, 152064, dtype="float16"),
    "olmo2": _config("Olmo2ForCausalLM", "olmo2", 32, 4096, 11008, 32, 32, 4096, 100352),
    "gpt-oss": _config("GptOssForCausalLM", "gpt_oss", 24, 2880, 2880, 64, 8, 131072, 201088, **_SINKS),
    "deepseek-v2-lite": _config(
        "DeepseekV2ForCausalLM", "deepseek_v2", 27, 2048, 10944, 16, 16, 163840, 102400, **_V2_LITE
    ),
    "deepseek-v3": _config(
        "DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 18432, 128, 128, 163840, 129280, **_V3
    ),
    "deepseek-v32": _config(
        "DeepseekV32ForCausalLM", "deepseek_v32", 61, 7168, 18432, 128, 128, 163840, 129280, **_V3, **_INDEXER
    ),
    "gemma3": _config("Gemma3ForCausalLM", "gemma3_text", 48, 3840, 15360, 16, 8, 131072, 262208, **_GEMMA3),
    "nemotron-h": _config(
        "NemotronHForCausalLM", "nemotron_h", 24, 4096, 21504, 32, 8, 8192, 131072, **_MAMBA
    ),
    "qwen3.5": _with_vision(
        _config(
            "Qwen3_5ForConditionalGeneration",
            "qwen3_5_text",
            64,
            5120,
            17408,
            24,
            4,
            262144,
            248320,
            **_DELTA,
        ),
        depth=27,
        hidden_size=1152,
    ),
    "gemma4": _with_vision(
        _config(
            "Gemma4ForConditionalGeneration", "gemma4_text", 30, 2816, 2112, 16, 8, 262144, 262144, **_GEMMA4
        ),
        num_hidden_layers=27,
        hidden_size=1152,
    ),
}


def write_model(parent, name):
    """A folder that holds nothing but the config."""
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder
