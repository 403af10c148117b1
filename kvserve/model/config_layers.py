"""The layers of a model, from the text part of its config.json.

A family is listed only when its cache is known. Any other is "not understood", since a key that
looks ordinary (head_dim, sliding_window) means something else in each new architecture.
"""

from collections.abc import Callable
from dataclasses import replace

from kvserve.model.description import (
    MOST_LAYERS,
    Attention,
    Layer,
    NotUnderstood,
    RecurrentState,
    latent_attention,
)
from kvserve.model.metadata import Metadata

FULL, SLIDING, CHUNKED, LINEAR = (f"{kind}_attention" for kind in ("full", "sliding", "chunked", "linear"))
DTYPES = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}

_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gemma4": 6, "cohere2": 4, "gpt_oss": 2, "olmo3": 4}
_DEFAULTS = {
    # Multimodal Gemma 3 checkpoints leave out every key that equals its default.
    "gemma3": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262208}
    | {"max_position_embeddings": 131072, "sliding_window": 4096},
}


def with_defaults(config: Metadata, family: str | None) -> Metadata:
    return Metadata(_DEFAULTS.get(family or "", {}) | config)


def layers_of(config: Metadata, family: str | None) -> tuple[Layer, ...]:
    if family is None or family not in _READERS:
        raise NotUnderstood(f"kvserve has no cache formula for the architecture {family or '(not named)'}")
    return tuple(_READERS[family](config, family))


def _count(config: Metadata) -> int:
    count = config.number("num_hidden_layers", "n_layer")
    if count > MOST_LAYERS:
        raise NotUnderstood(f"it claims {count} layers")
    return count


def _attention(config: Metadata) -> Attention:
    heads = config.number("num_attention_heads", "n_head")
    size = (
        config.optional("head_dim", "attention_head_dim") or config.number("hidden_size", "n_embd") // heads
    )
    if not size:
        raise NotUnderstood("it has more heads than hidden values")
    kv_heads = config.optional("num_key_value_heads") or (1 if config.get("multi_query") else heads)
    return Attention(heads, kv_heads, size, size)


def _kinds(config: Metadata, family: str) -> list[str]:
    count = _count(config)
    if listed := config.per_layer("layer_types", count):
        return [str(kind) for kind in listed]
    if every := config.optional("full_attention_interval"):
        return [LINEAR if (index + 1) % every else FULL for index in range(count)]
    if family == "llama4" and config.optional("attention_chunk_size"):
        local = config.per_layer("no_rope_layers", count) or [(index + 1) % 4 for index in range(count)]
        return [CHUNKED if is_local else FULL for is_local in local]
    if not config.optional("sliding_window") or config.get("use_sliding_window") is False:
        return [FULL] * count
    if every := config.optional("sliding_window_pattern") or _FULL_EVERY.get(family):
        return [SLIDING if (index + 1) % every else FULL for index in range(count)]
    first_sliding = config.optional("max_window_layers") or 0
    return [SLIDING if index >= first_sliding else FULL for index in range(count)]


def _transformer(config: Metadata, family: str) -> list[Layer]:
    base = replace(_attention(config), sinks=family == "gpt_oss")
    limit = config.optional("max_position_embeddings")
    kinds = _kinds(config, family)
    first_shared = len(kinds) - (config.optional("num_kv_shared_layers") or 0)
    layers = []
    for index, kind in enumerate(kinds):
        if kind == LINEAR:
            layers.append(Layer(state=_gated_delta_state(config)))
            continue
        if kind == FULL:
            attention = _global_attention(base, config)
        elif kind in (SLIDING, CHUNKED):
            window = config.number("sliding_window" if kind == SLIDING else "attention_chunk_size")
            attention = base if limit and window >= limit else replace(base, window=window)
            attention = replace(attention, chunked=kind == CHUNKED and attention.window is not None)
        else:
            raise NotUnderstood(f"it has layers of the kind {kind}")
        layers.append(Layer(replace(attention, shares_kv=index >= first_shared)))
    return layers


def _global_attention(base: Attention, config: Metadata) -> Attention:
    """Gemma 4 gives its full layers larger heads, and fewer of them."""
    size = config.optional("global_head_dim") or base.head_dim
    kv_heads = config.optional("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
    return replace(base, head_dim=size, v_head_dim=size, kv_heads=kv_heads or base.kv_heads)


def _gated_delta_state(config: Metadata) -> RecurrentState:
    key_dim = config.number("linear_key_head_dim")
    keys = config.number("linear_num_key_heads") * key_dim
    values = config.number("linear_num_value_heads") * config.number("linear_value_head_dim")
    conv = (2 * keys + values) * (config.number("linear_conv_kernel_dim") - 1)
    return RecurrentState(
        "gated-delta", conv, values * key_dim, DTYPES.get(config.text("mamba_ssm_dtype") or "")
    )


def _latent(config: Metadata, family: str) -> list[Layer]:
    count = _count(config)
    base = latent_attention(
        config.number("num_attention_heads"), config.number("kv_lora_rank"), config.number("qk_rope_head_dim")
    )
    if not config.optional("index_topk"):
        return [Layer(base)] * count
    indexers = config.per_layer("indexer_types", count) or ["full"] * count
    size = config.number("index_head_dim")
    return [
        Layer(replace(base, sparse=True, index_head_dim=size if own == "full" else None)) for own in indexers
    ]


def nemotron_pattern(config: Metadata) -> str:
    """One letter a layer: M Mamba, * attention, - feed-forward, E experts."""
    letters = {"mamba": "M", "attention": "*", "mlp": "-", "moe": "E"}
    listed = config.per_layer("layers_block_type", config.optional("num_hidden_layers") or 0)
    if isinstance(config.get("layers_block_type"), list):
        listed = listed or config["layers_block_type"]
    pattern = config.text("hybrid_override_pattern") or "".join(
        letters.get(str(k), "?") for k in listed or ()
    )
    if not 0 < len(pattern) <= MOST_LAYERS or set(pattern) - set(letters.values()):
        raise NotUnderstood("its layer pattern is missing, or has kinds that kvserve does not know")
    return pattern


def _nemotron(config: Metadata, family: str) -> list[Layer]:
    inner = config.number("mamba_num_heads") * config.number("mamba_head_dim")
    size = config.number("ssm_state_size")
    conv = (inner + 2 * config.number("n_groups") * size) * (config.number("conv_kernel") - 1)
    state = RecurrentState(
        "mamba", conv, inner * size, DTYPES.get(config.text("mamba_ssm_cache_dtype") or "")
    )
    kinds = {"M": Layer(state=state), "*": Layer(_attention(config))}
    return [kinds.get(letter, Layer()) for letter in nemotron_pattern(config)]


_TRANSFORMERS = """
    llama llama4 mistral ministral ministral3 mixtral qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe
    qwen3_vl qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe gemma gemma2 gemma3 gemma3n gemma4 gpt_oss phi phi3
    phimoe olmo olmo2 olmo3 olmoe granite granitemoe cohere cohere2 glm glm4 glm4_moe minimax_m2 mimo
    smollm3 starcoder2 stablelm internlm2 internlm3 seed_oss gpt2 gpt_neox gpt_bigcode opt apertus nemotron
"""
_LATENT = "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm_moe_dsa glm4_moe_lite minicpm3"
_READERS: dict[str, Callable[[Metadata, str], list[Layer]]] = {
    **dict.fromkeys(_TRANSFORMERS.split(), _transformer),
    **dict.fromkeys(_LATENT.split(), _latent),
    "nemotron_h": _nemotron,
}
