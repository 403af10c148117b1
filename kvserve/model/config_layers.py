"""The layers of a model, from the text part of its config.json."""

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
from kvserve.model.families import BY_CONFIG, UNKNOWN, Cache, Family, Windows
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

FULL, SLIDING, CHUNKED, LINEAR = (f"{kind}_attention" for kind in ("full", "sliding", "chunked", "linear"))
DTYPES = {"bfloat16": "bf16", "float16": "f16", "half": "f16", "float32": "f32", "float": "f32"}


def layers_of(config: Metadata, name: str) -> tuple[Layer, ...]:
    family = BY_CONFIG.get(name, UNKNOWN)
    if family.cache not in _READERS:
        raise NotUnderstood(f"kvserve has no cache formula for the architecture {name or '(not named)'}")
    return tuple(_READERS[family.cache](config, family))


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


def _kinds(config: Metadata, windows: Windows) -> list[str]:
    count = _count(config)
    if listed := config.per_layer("layer_types", count):
        return [str(kind) for kind in listed]
    if every := config.optional("full_attention_interval"):
        return [LINEAR if (index + 1) % every else FULL for index in range(count)]
    if windows.chunked and windows.period and config.optional("attention_chunk_size"):
        local = config.per_layer("no_rope_layers", count) or windows.local_layers(count, windows.period)
        return [CHUNKED if is_local else FULL for is_local in local]
    if not config.optional("sliding_window") or config.get("use_sliding_window") is False:
        return [FULL] * count
    if every := config.optional("sliding_window_pattern") or (None if windows.chunked else windows.period):
        return [SLIDING if is_local else FULL for is_local in windows.local_layers(count, every)]
    first_sliding = config.optional("max_window_layers") or 0
    return [SLIDING if index >= first_sliding else FULL for index in range(count)]


def _transformer(config: Metadata, family: Family) -> list[Layer]:
    base = replace(_attention(config), sinks=Quirk.SINKS in family.quirks)
    limit = config.optional("max_position_embeddings")
    kinds = _kinds(config, family.windows or Windows())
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


def _latent(config: Metadata, family: Family) -> list[Layer]:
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


def _nemotron(config: Metadata, family: Family) -> list[Layer]:
    inner = config.number("mamba_num_heads") * config.number("mamba_head_dim")
    size = config.number("ssm_state_size")
    conv = (inner + 2 * config.number("n_groups") * size) * (config.number("conv_kernel") - 1)
    state = RecurrentState(
        "mamba", conv, inner * size, DTYPES.get(config.text("mamba_ssm_cache_dtype") or "")
    )
    kinds = {"M": Layer(state=state), "*": Layer(_attention(config))}
    return [kinds.get(letter, Layer()) for letter in nemotron_pattern(config)]


_READERS: dict[Cache | None, Callable[[Metadata, Family], list[Layer]]] = {
    Cache.ATTENTION: _transformer,
    Cache.GATED_DELTA: _transformer,
    Cache.LATENT: _latent,
    Cache.SPARSE_LATENT: _latent,
    Cache.MAMBA_ATTENTION_OR_FFN: _nemotron,
}
