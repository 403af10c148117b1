"""The layers of a model, from the text part of its config.json."""

from dataclasses import replace

from kvserve.model.config_kinds import Kind, kinds_of, listed_windows
from kvserve.model.config_states import STATES
from kvserve.model.description import (
    INDEXED_COMPRESSION,
    MOST_LAYERS,
    Attention,
    Layer,
    NotUnderstood,
    RecurrentState,
    latent_attention,
)
from kvserve.model.families import BY_CONFIG, UNKNOWN, Cache, Family
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_ATTENDING = (Kind.FULL, Kind.SLIDING, Kind.CHUNKED, Kind.BOTH)
_COMPRESSIONS = {"compressed_sparse_attention": INDEXED_COMPRESSION, "heavily_compressed_attention": 128}
_SLIDING_KEYS = {
    "swa_num_attention_heads": "num_attention_heads",
    "num_sliding_attention_heads": "num_attention_heads",
    "swa_num_key_value_heads": "num_key_value_heads",
    "swa_head_dim": "head_dim",
    "swa_v_head_dim": "v_head_dim",
}


def layers_of(config: Metadata, name: str) -> tuple[Layer, ...]:
    family = BY_CONFIG.get(name, UNKNOWN)
    if family.cache is None:
        raise NotUnderstood(f"kvserve has no cache formula for the architecture {name or '(not named)'}")
    kinds = kinds_of(config, family)
    count = len(kinds)
    first_shared = count - (config.optional("num_kv_shared_layers") or 0)
    windows = listed_windows(config, count) or [None] * count
    indexers = _indexers(config, family, count)
    layers = []
    for index, kind in enumerate(kinds):
        attention = None
        if kind in _ATTENDING and (own := _config_of_layer(config, kind, index, count)):
            attention = _windowed(_attention(own, family), own, kind, windows[index])
            attention = replace(attention, shares_kv=index >= first_shared, index_head_dim=indexers[index])
            attention = replace(attention, sparse=attention.is_mla and any(indexers))
            if family.cache is Cache.COMPRESSED:
                attention = attention.compressed(
                    _compression(config, index, count), config.number("index_head_dim")
                )
        is_recurrent = kind in (Kind.RECURRENT, Kind.BOTH)
        layers.append(Layer(attention, _state(config, family) if is_recurrent else None))
    return _looped(config, layers)


def _config_of_layer(config: Metadata, kind: Kind, index: int, count: int) -> Metadata | None:
    """With the layer's own figures under the usual keys. None where its attention was pruned."""
    own = Metadata(config)
    if kind is Kind.SLIDING:
        own |= {usual: config[key] for key, usual in _SLIDING_KEYS.items() if config.optional(key)}
    elif size := config.optional("global_head_dim"):
        own["head_dim"] = size
    if kind is Kind.FULL and config.get("attention_k_eq_v") and config.optional("num_global_key_value_heads"):
        own["num_key_value_heads"] = config["num_global_key_value_heads"]
    if heads := config.per_layer("num_attention_heads_per_layer", count):
        own["num_attention_heads"] = heads[index]
    changes = config.section("per_layer_config")
    own |= changes.section(
        *(key for key in changes if key.isdecimal() and key.lstrip("0") == str(index or ""))
    )
    if blocks := config.per_layer("block_configs", count):
        searched = Metadata(block=blocks[index]).section("block").section("attention")
        if searched.get("no_op") or searched.get("replace_with_linear"):
            return None
        if group := searched.optional("n_heads_in_group"):
            own["num_key_value_heads"] = config.number("num_attention_heads") // group
    return own


def _attention(config: Metadata, family: Family) -> Attention:
    heads = config.number("num_attention_heads", "n_head")
    may_be_latent = family.cache in (Cache.KIMI_DELTA, Cache.LIGHTNING) and config.optional("kv_lora_rank")
    if may_be_latent or family.cache in (Cache.LATENT, Cache.SPARSE_LATENT):
        return latent_attention(heads, config.number("kv_lora_rank"), config.number("qk_rope_head_dim"))
    size = config.optional("head_dim", "attention_head_dim") or (
        config.number("hidden_size", "n_embd", "n_embed") // heads
    )
    if not size:
        raise NotUnderstood("it has more heads than hidden values")
    value_size = config.optional("v_head_dim") if Quirk.NARROW_VALUES in family.quirks else None
    has_sinks = Quirk.SINKS in family.quirks and config.get("attention_sinks") is not False
    return Attention(heads, _kv_heads(config) or heads, size, value_size or size, sinks=has_sinks)


def _kv_heads(config: Metadata) -> int | None:
    if named := config.optional("num_attention_groups", "num_key_value_heads"):
        return named
    if config.get("multi_query_attention"):
        return config.optional("multi_query_group_num")
    if config.get("new_decoder_architecture"):
        return config.optional("num_kv_heads")
    return 1 if config.get("multi_query") else None


def _windowed(attention: Attention, config: Metadata, kind: Kind, listed: int | None) -> Attention:
    if kind is Kind.CHUNKED:
        window = config.number("attention_chunk_size")
    elif kind is Kind.SLIDING:
        window = listed or config.number("sliding_window_size", "sliding_window", "window_size")
    else:
        return attention
    limit = config.optional("max_position_embeddings")
    if limit and window >= limit:
        return attention
    has_sinks = attention.sinks or config.get("add_swa_attention_sink_bias") is True
    return replace(attention, window=window, chunked=kind is Kind.CHUNKED, sinks=has_sinks)


def _indexers(config: Metadata, family: Family, count: int) -> list[int | None]:
    """For each layer, the head size of the indexer whose keys it keeps."""
    if Quirk.INDEXED_BLOCKS in family.quirks:
        sparse = config.section("sparse_attention_config")
        own = sparse.per_layer("sparse_attention_freq", count) or [
            kind != "full_attention" for kind in config.per_layer("layer_types", count) or [None] * count
        ]
        size = sparse.optional("sparse_index_dim") or config.number("index_head_dim")
        return [size if has else None for has in own]
    if family.cache not in (Cache.LATENT, Cache.SPARSE_LATENT) or not config.optional("index_topk"):
        return [None] * count
    kinds = config.per_layer("indexer_types", count) or ["full"] * count
    return [config.number("index_head_dim") if kind == "full" else None for kind in kinds]


def _compression(config: Metadata, index: int, count: int) -> int:
    if ratios := config.per_layer("compress_ratios", count):
        ratio = ratios[index]
    elif kinds := config.per_layer("layer_types", count):
        ratio = _COMPRESSIONS.get(str(kinds[index]), 0)
    else:
        raise NotUnderstood("its metadata has no usable compress_ratios")
    if ratio not in (0, *_COMPRESSIONS.values()):
        raise NotUnderstood(f"it compresses a layer by {ratio}")
    return int(ratio)


def _state(config: Metadata, family: Family) -> RecurrentState:
    if family.cache not in STATES:
        raise NotUnderstood("it has recurrent layers, which its family lacks")
    return STATES[family.cache](config)


def _looped(config: Metadata, layers: list[Layer]) -> tuple[Layer, ...]:
    """Layers that run several times may keep a cache for each pass."""
    if config.get("recurrent_kv_cache_mode") != "per_loop":
        return tuple(layers)
    first, passes = config.optional("n_input_layers") or 0, config.optional("n_recurrent_loops") or 1
    repeated = layers[first : first + config.number("n_recurrent_layers")]
    if len(repeated) * passes > MOST_LAYERS:
        raise NotUnderstood(f"it claims {passes} passes")
    return tuple(layers + repeated * (passes - 1))
