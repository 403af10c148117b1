"""Which kind each layer is. Every maker of models has its own way to say so in config.json."""

from enum import Enum, auto

from kvserve.model.description import MOST_LAYERS, NotUnderstood
from kvserve.model.families import Cache, Family, Windows
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk


class Kind(Enum):
    FULL = auto()
    SLIDING = auto()
    CHUNKED = auto()
    RECURRENT = auto()
    BOTH = auto()  # full attention and a recurrent state
    DENSE = auto()  # a feed-forward alone
    EXPERTS = auto()


_NAMES = {
    **dict.fromkeys(("full_attention", "attention", "*"), Kind.FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "sparse_attention"), Kind.FULL),
    **dict.fromkeys(("minimax_m3_sparse",), Kind.FULL),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), Kind.SLIDING),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), Kind.RECURRENT),
    **dict.fromkeys(("mlp", "-"), Kind.DENSE),
    **dict.fromkeys(("moe", "E"), Kind.EXPERTS),
    "sliding_attention": Kind.SLIDING,
    "chunked_attention": Kind.CHUNKED,
    "hybrid": Kind.BOTH,
}
_IN_EVERY_LAYER = {
    Cache.COMPRESSED: Kind.SLIDING,
    Cache.MAMBA_ALONE: Kind.RECURRENT,
    Cache.MAMBA_AND_ATTENTION: Kind.BOTH,
}


def kinds_of(config: Metadata, family: Family) -> list[Kind]:
    if family.cache is Cache.MAMBA_ATTENTION_OR_FFN:
        return _named(_nemotron_pattern(config))
    count = _count(config, family)
    if family.cache in _IN_EVERY_LAYER:
        return [_IN_EVERY_LAYER[family.cache]] * count
    if pattern := config.per_layer("hybrid_layer_pattern", count):
        return [Kind.SLIDING if is_local else Kind.FULL for is_local in pattern]
    if listed := config.per_layer("layer_types", count) or config.per_layer("layers_block_type", count):
        return _named(listed)
    if family.cache in (Cache.ATTENTION, Cache.LATENT, Cache.SPARSE_LATENT):
        return _local_kinds(config, family.windows or Windows(), count)
    attending = _attending(config, family, count)
    return [Kind.FULL if index in attending else Kind.RECURRENT for index in range(count)]


def _named(names: list[object]) -> list[Kind]:
    if unknown := [name for name in names if str(name) not in _NAMES]:
        raise NotUnderstood(f"it has layers of the kind {unknown[0]}")
    return [_NAMES[str(name)] for name in names]


def _count(config: Metadata, family: Family) -> int:
    if Quirk.TWO_ATTENTIONS_IN_A_LAYER in family.quirks:
        count = 2 * config.number("num_layers")
    else:
        count = config.number("num_hidden_layers", "n_layer", "num_layers")
    if count > MOST_LAYERS:
        raise NotUnderstood(f"it claims {count} layers")
    return count


def _nemotron_pattern(config: Metadata) -> list[object]:
    listed = config.items_of("layers_block_type")[: config.optional("num_hidden_layers")]
    pattern = list(config.text("hybrid_override_pattern") or listed)
    if not 0 < len(pattern) <= MOST_LAYERS:
        raise NotUnderstood("its layer pattern is missing")
    return pattern


def _attending(config: Metadata, family: Family, count: int) -> list[object]:
    """The layers of a hybrid that are not recurrent."""
    if from_one := config.section("linear_attn_config").items_of("full_attn_layers"):
        return [index for index in range(count) if index + 1 in from_one]
    if listed := config.items_of("full_attn_idxs"):
        return listed
    if period := config.optional("attn_layer_period"):
        return [*range(config.optional("attn_layer_offset") or 0, count, period)]
    every = config.number("full_attention_interval", "layer_group_size")
    whole_groups = count // every * every if family.cache is Cache.KIMI_DELTA else count
    return [index for index in range(count) if (index + 1) % every == 0 or index >= whole_groups]


def listed_windows(config: Metadata, count: int) -> list[int | None] | None:
    """Where each layer has a window of its own."""
    if reaches := config.per_layer("window_sizes", count):
        # How far a token looks back and ahead, itself left out.
        backs = (Metadata(back=each[0] if isinstance(each, list) and each else None) for each in reaches)
        return [(back := each.optional("back")) and back + 1 for each in backs]
    sizes = config.per_layer("sliding_windows", count) or config.per_layer(
        "interleaved_sliding_window", count
    )
    return [Metadata(size=size).optional("size") for size in sizes] if sizes else None


def _local_kinds(config: Metadata, windows: Windows, count: int) -> list[Kind]:
    if listed := listed_windows(config, count):
        return [Kind.SLIDING if window else Kind.FULL for window in listed]
    if windows.chunked and windows.period and config.optional("attention_chunk_size"):
        local = config.per_layer("no_rope_layers", count) or windows.local_layers(count, windows.period)
        return [Kind.CHUNKED if is_local else Kind.FULL for is_local in local]
    if not config.optional("sliding_window", "window_size") or config.get("use_sliding_window") is False:
        return [Kind.FULL] * count
    every = config.optional("sliding_window_pattern", "global_attn_every_n_layers")
    if every := every or (None if windows.chunked else windows.period):
        return [Kind.SLIDING if is_local else Kind.FULL for is_local in windows.local_layers(count, every)]
    if windows.must_be_listed:
        raise NotUnderstood("its config does not list the sliding-window layers")
    first_sliding = config.optional("max_window_layers") or 0
    return [Kind.SLIDING if index >= first_sliding else Kind.FULL for index in range(count)]
