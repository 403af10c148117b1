"""The layers of a model, from its GGUF metadata as llama.cpp reads it (src/models/ in 1.0)."""

from dataclasses import replace

from kvserve.model.description import (
    MOST_LAYERS,
    Attention,
    Layer,
    NotUnderstood,
    RecurrentState,
    latent_attention,
)
from kvserve.model.families import BY_GGUF, UNKNOWN, Cache, Family, Windows
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_BOTH_IN_EVERY_LAYER = (Cache.MAMBA_AND_ATTENTION, Cache.CONV_AND_ATTENTION)
_ATTENTION_INTERVALS = {Cache.GATED_DELTA: 4, Cache.LIGHTNING: 8}
_SHARED_INDEXERS_FROM_CONTEXT = 2**20


def layers_of(keys: Metadata, name: str | None) -> tuple[Layer, ...]:
    family = BY_GGUF.get(name or "", UNKNOWN)
    if family.cache is None:
        raise NotUnderstood(f"kvserve has no cache formula for the GGUF architecture {name or '(not named)'}")
    if keys.get("attention.causal") is False:
        raise NotUnderstood("it is an encoder, and generates no text")
    # Layers for multi-token prediction come last, and keep no cache in ordinary decoding.
    count = keys.number("block_count") - (keys.optional("nextn_predict_layers") or 0)
    loops = keys.optional("num_loops") or 1
    if not 0 < count * loops <= MOST_LAYERS:
        raise NotUnderstood(f"it claims {count * loops} layers")
    attentions = _attentions(keys, family, count)
    recurrent = _recurrent_layers(keys, family.cache, attentions)
    layers = [
        Layer(
            attention if family.cache in _BOTH_IN_EVERY_LAYER or not is_recurrent else None,
            _state(keys, family.cache, attentions, index) if is_recurrent else None,
        )
        for index, (attention, is_recurrent) in enumerate(zip(attentions, recurrent, strict=True))
    ]
    if family.cache is Cache.MAMBA_ATTENTION_OR_FFN:
        widths = _each(keys, "feed_forward_length", count, [0] * count)
        layers = [Layer() if width else layer for layer, width in zip(layers, widths, strict=True)]
    if not any(layer.attention or layer.state for layer in layers):
        raise NotUnderstood("its metadata names no attention heads")
    return tuple(layers * loops)


def _attentions(keys: Metadata, family: Family, count: int) -> list[Attention | None]:
    heads = _each(keys, "attention.head_count", count, [0] * count)
    kv_heads = _each(keys, "attention.head_count_kv", count, heads)
    windows = _windows(keys, family.windows, count)
    first_shared = family.gguf_cached_layers or count - (keys.optional("attention.shared_kv_layers") or 0)
    sources = _each(keys, "attention.kv_source_map", count, list(range(count)))
    indexers = _indexers(keys, family, count)
    ratios = _each(keys, "attention.compress_ratios", count, [0] * count)
    attentions: list[Attention | None] = [None] * count
    for index in (at for at in range(count) if heads[at] and kv_heads[at]):
        attention = replace(
            _attention(keys, heads[index], kv_heads[index], windows[index]),
            chunked=bool(windows[index] and family.windows and family.windows.chunked),
            sinks=Quirk.SINKS in family.quirks,
            shares_kv=index >= first_shared or sources[index] != index,
            index_head_dim=indexers[index],
        )
        attention = replace(attention, sparse=attention.is_mla and any(indexers))
        if family.cache is Cache.COMPRESSED:
            attention = attention.compressed(ratios[index], keys.number("attention.indexer.key_length"))
        attentions[index] = attention
    return attentions


def _indexers(keys: Metadata, family: Family, count: int) -> list[int | None]:
    """For each layer, the values that its indexer keeps for a token."""
    if not family.gguf_index_keys or not keys.optional("attention.indexer.top_k"):
        return [None] * count
    own = keys.per_layer("attention.indexer.types", count)
    is_long = (keys.optional("context_length") or 0) >= _SHARED_INDEXERS_FROM_CONTEXT
    if not own and Quirk.LLAMACPP_ASSUMES_SHARED_INDEXERS in family.quirks and is_long:
        own = [index < 2 or index % 4 == 2 for index in range(count)]
    first = keys.optional("leading_dense_block_count") if family.cache is Cache.ATTENTION else 0
    size = family.gguf_index_keys * keys.number("attention.indexer.key_length")
    return [size if has else None for has in own or [index >= (first or 0) for index in range(count)]]


def _recurrent_layers(keys: Metadata, cache: Cache, attentions: list[Attention | None]) -> list[bool]:
    count = len(attentions)
    if cache in (*_BOTH_IN_EVERY_LAYER, Cache.RWKV, Cache.MAMBA_ALONE):
        return [True] * count
    if cache in _ATTENTION_INTERVALS:
        every = keys.optional("full_attention_interval") or _ATTENTION_INTERVALS[cache]
        listed = keys.per_layer("attention.recurrent_layers", count)
        return [bool(listed[index] if listed else (index + 1) % every) for index in range(count)]
    fills_gaps = cache in (Cache.MAMBA, Cache.MAMBA_ATTENTION_OR_FFN, Cache.KIMI_DELTA, Cache.SHORT_CONV)
    return [fills_gaps and not attention for attention in attentions]


def _each(keys: Metadata, key: str, count: int, default: list[int]) -> list[int]:
    values = keys.per_layer(key, count) or ([keys[key]] * count if key in keys else default)
    if not all(isinstance(value, int) and 0 <= value < 2**31 for value in values):
        raise NotUnderstood(f"its {key} is no whole number")
    return values


def _windows(keys: Metadata, pattern: Windows | None, count: int) -> list[int | None]:
    given = keys.optional("attention.sliding_window")
    is_turned_off = keys.get("attention.sliding_window") == 0
    if not pattern or is_turned_off or pattern.only_with_layers not in (None, count):
        return [None] * count
    if pattern.only_if_named and not given:
        return [None] * count
    window = pattern.size if pattern.overrides_file else given or pattern.size
    local = (
        [True] * count if pattern.everywhere else keys.per_layer("attention.sliding_window_pattern", count)
    )
    if local is None:
        if pattern.must_be_listed or not pattern.period:
            raise NotUnderstood("its metadata does not list the sliding-window layers")
        period = keys.optional("attention.sliding_window_pattern") or pattern.period
        local = pattern.local_layers(count, period)
    return [window if is_local else None for is_local in local]


def _attention(keys: Metadata, heads: int, kv_heads: int, window: int | None) -> Attention:
    if keys.optional("attention.key_length_mla"):
        return latent_attention(
            heads, keys.number("attention.kv_lora_rank"), keys.optional("rope.dimension_count") or 0
        )
    sizes = [
        keys.optional(f"attention.{side}_length{'_swa' if window else ''}", f"attention.{side}_length")
        or max(1, keys.number("embedding_length") // heads)
        for side in ("key", "value")
    ]
    return Attention(heads, kv_heads, sizes[0], sizes[1], window)


def _state(keys: Metadata, cache: Cache, attentions: list[Attention | None], index: int) -> RecurrentState:
    own = attentions[index]
    if cache is Cache.RWKV:
        hidden, shifts = keys.number("embedding_length"), keys.optional("token_shift_count") or 2
        return RecurrentState("linear", shifts * hidden, hidden * keys.number("wkv.head_size"))
    if cache is Cache.SHORT_CONV:
        return RecurrentState(
            "conv", keys.number("embedding_length") * (keys.number("shortconv.l_cache") - 1), 0
        )
    if cache is Cache.LIGHTNING and own:
        return RecurrentState("linear", 0, own.heads * own.head_dim**2)
    if cache is Cache.CONV_AND_ATTENTION and own:
        # ZAYA convolves queries and keys twice, and takes half of each value from the token before.
        history, channels = (
            2 * (keys.number("ssm.conv_kernel") - 1),
            (own.heads + own.kv_heads) * own.head_dim,
        )
        return RecurrentState("linear", history * channels, own.kv_heads * own.v_head_dim // 2)
    if cache is Cache.KIMI_DELTA:
        heads = max(_each(keys, "attention.head_count", len(attentions), [0]))
        return RecurrentState.kimi_delta(
            heads, keys.number("kda.head_dim"), keys.optional("ssm.conv_kernel") or 4
        )
    inner, size = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    conv = (keys.number("ssm.conv_kernel") - 1) * (inner + 2 * (keys.optional("ssm.group_count") or 0) * size)
    if index in keys.items_of("ple.layers"):  # n-gram embeddings pass through a dilated convolution
        history = (keys.number("ple.conv_kernel") - 1) * keys.number("ple.ngram_size")
        conv += history * keys.number("hyper_connection.count") * keys.number("embedding_length")
    return RecurrentState("gated-delta" if cache is Cache.GATED_DELTA else "mamba", conv, inner * size)
