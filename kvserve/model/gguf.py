"""A model's description from its GGUF headers, as llama.cpp reads them (src/models/ in 1.0)."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvserve.model.description import (
    MOST_LAYERS,
    Attention,
    Layer,
    Model,
    NotUnderstood,
    RecurrentState,
    Weights,
    latent_attention,
)
from kvserve.model.families import BY_GGUF, UNKNOWN, Cache, Windows
from kvserve.model.gguf_header import Header
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

ARCHITECTURES = tuple(BY_GGUF)
_MAMBA = (Cache.MAMBA, Cache.MAMBA_AND_ATTENTION)
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Every file of the model that this file is part of, the first one first."""
    split = _SPLIT.fullmatch(name)
    if not split or not int(split[3]):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" for number in range(1, int(split[3]) + 1)]


def describe_gguf(headers: Sequence[Header]) -> Model:
    everything = Metadata(headers[0]["metadata"])
    family = everything.text("general.architecture")
    prefix = f"{family}."
    keys = Metadata({key.removeprefix(prefix): v for key, v in everything.items() if key.startswith(prefix)})
    parts: Counter[str] = Counter()
    for header in headers:
        parts.update(header["part_bytes"])
    blocks = min(keys.optional("block_count") or 0, MOST_LAYERS)
    routed = _widest(keys, "expert_used_count") * _widest(keys, "expert_feed_forward_length")
    layer_bytes = tuple(parts[f"blk.{index}"] for index in range(blocks))
    model = Model(
        family=family,
        max_context=keys.optional("context_length"),
        unscaled_context=keys.optional("rope.scaling.original_context_length"),
        dtype="f16",
        hidden_size=keys.optional("embedding_length"),
        ffn_size=max(routed, _widest(keys, "feed_forward_length")) or None,
        vocab_size=keys.optional("vocab_size")
        or everything.section("tokenizer.ggml.tokens").optional("length"),
        tied_embeddings="output" not in parts,
        experts=keys.optional("expert_count") or 0,
        weights=Weights(parts.total(), 0.0, parts["token_embd"], parts["output"], layer_bytes),
        config=keys,
    )
    try:
        return replace(model, layers=tuple(_layers(keys, family)))
    except NotUnderstood as reason:
        return replace(model, unknown_reason=str(reason))


def _widest(keys: Metadata, key: str) -> int:
    """Of a key that holds one number, or one for each layer."""
    listed = keys.get(key)
    if not isinstance(listed, list):
        return keys.optional(key) or 0
    return max((each for each in listed if isinstance(each, int) and 0 < each < 2**31), default=0)


def _layers(keys: Metadata, name: str | None) -> list[Layer]:
    family = BY_GGUF.get(name or "", UNKNOWN)
    cache = family.cache
    if cache is None:
        raise NotUnderstood(f"kvserve has no cache formula for the GGUF architecture {name or '(not named)'}")
    # Layers for multi-token prediction come last, and keep no cache in ordinary decoding.
    count = keys.number("block_count") - (keys.optional("nextn_predict_layers") or 0)
    if not 0 < count <= MOST_LAYERS:
        raise NotUnderstood(f"it claims {count} layers")
    heads = _each(keys, "attention.head_count", count, [0] * count)
    kv_heads = _each(keys, "attention.head_count_kv", count, heads)
    ffn = _each(keys, "feed_forward_length", count, [0] * count)
    windows = _windows(keys, family.windows, count)
    shared = keys.optional("attention.shared_kv_layers") or 0
    first_shared = family.gguf_cached_layers or count - shared
    every = keys.optional("full_attention_interval") or 4
    listed = keys.per_layer("attention.recurrent_layers", count)
    layers = []
    for index in range(count):
        if cache is Cache.GATED_DELTA and (listed[index] if listed else (index + 1) % every):
            layers.append(Layer(state=_state(keys, "gated-delta")))
        elif heads[index] and kv_heads[index]:
            attention = _attention(keys, heads[index], kv_heads[index], windows[index])
            attention = replace(
                attention,
                chunked=bool(windows[index] and family.windows and family.windows.chunked),
                sinks=Quirk.SINKS in family.quirks,
                shares_kv=index >= first_shared,
            )
            if cache is Cache.SPARSE_LATENT:
                indexer = keys.number("attention.indexer.key_length")
                attention = replace(attention, sparse=True, index_head_dim=indexer)
            state = _state(keys, "mamba") if cache is Cache.MAMBA_AND_ATTENTION else None
            layers.append(Layer(attention, state))
        elif cache is Cache.KIMI_DELTA:
            layers.append(Layer(state=_kimi_state(keys, max(heads))))
        elif cache in _MAMBA or (cache is Cache.MAMBA_ATTENTION_OR_FFN and not ffn[index]):
            layers.append(Layer(state=_state(keys, "mamba")))
        else:
            layers.append(Layer())
    if not any(layer.attention or layer.state for layer in layers):
        raise NotUnderstood("its metadata names no attention heads")
    return layers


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
    local = keys.per_layer("attention.sliding_window_pattern", count)
    if local is None:
        if pattern.must_be_listed or not pattern.period:
            raise NotUnderstood("its metadata does not list the sliding-window layers")
        period = keys.optional("attention.sliding_window_pattern") or pattern.period
        local = pattern.local_layers(count, period)
    return [window if is_local else None for is_local in local]


def _attention(keys: Metadata, heads: int, kv_heads: int, window: int | None) -> Attention:
    if keys.optional("attention.key_length_mla"):
        return latent_attention(
            heads, keys.number("attention.kv_lora_rank"), keys.number("rope.dimension_count")
        )
    sizes = [
        keys.optional(f"attention.{side}_length{'_swa' if window else ''}", f"attention.{side}_length")
        or max(1, keys.number("embedding_length") // heads)
        for side in ("key", "value")
    ]
    return Attention(heads, kv_heads, sizes[0], sizes[1], window)


def _state(keys: Metadata, kind: str) -> RecurrentState:
    inner, size = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    groups = keys.optional("ssm.group_count") or 0
    return RecurrentState(
        kind, (keys.number("ssm.conv_kernel") - 1) * (inner + 2 * groups * size), inner * size
    )


def _kimi_state(keys: Metadata, heads: int) -> RecurrentState:
    """Queries, keys and values each have a convolution."""
    size, kernel = keys.number("kda.head_dim"), keys.optional("ssm.conv_kernel") or 4
    return RecurrentState("gated-delta", 3 * (kernel - 1) * heads * size, heads * size * size)
