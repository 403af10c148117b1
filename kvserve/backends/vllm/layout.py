"""How vLLM cuts the cache into blocks, after v1/core/kv_cache_utils.py and platforms/interface.py.

Layers of one kind form groups. All groups draw blocks of one size in bytes from one pool.
"""

from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from math import ceil, lcm

from kvserve.backends.vllm import compressed, history, resolve, selection
from kvserve.backends.vllm.answer import Demand, answer_of
from kvserve.backends.vllm.resolve import Run
from kvserve.core.records import record
from kvserve.core.releases import Release
from kvserve.core.units import ceil_div, round_up
from kvserve.model.description import Attention, Layer, RecurrentState
from kvserve.model.metadata import Metadata

_VALUE_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1, "fp8_inc": 1}
_VALUE_BYTES_WITH_SCALES = {"nvfp4": 9 / 16, "nvfp4_4over6": 9 / 16}
_PER_TOKEN_BITS = {"int8_per_token_head": 8, "fp8_per_token_head": 8, "int4_per_token_head": 4}
_TURBOQUANT_BITS = {
    "turboquant_k8v4": (8, 4),
    "turboquant_4bit_nc": (4, 4),
    "turboquant_k3v4_nc": (3, 4),
    "turboquant_3bit_nc": (3, 3),
}
_PACKED_LATENT_BYTES = {"fp8_ds_mla": 656, "nvfp4_ds_mla": 352}
_SIZED = {
    *_VALUE_BYTES,
    *_VALUE_BYTES_WITH_SCALES,
    *_PER_TOKEN_BITS,
    *_TURBOQUANT_BITS,
    *_PACKED_LATENT_BYTES,
}
_SMALLEST_KERNEL_BLOCK = 16
_KERNEL_KEYS = ("linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "conv_L_cache")


def token_bytes(attention: Attention, kind: str, tensor: int) -> int:
    """What one token takes in one layer on one GPU, scales included."""
    keys, values = attention.head_dim, attention.v_head_dim
    if kind in _PACKED_LATENT_BYTES:
        head = _PACKED_LATENT_BYTES[kind]
    elif kind in _PER_TOKEN_BITS:
        head = (keys + values) * _PER_TOKEN_BITS[kind] // 8 + 8
    elif kind in _TURBOQUANT_BITS:
        key_bits, value_bits = _TURBOQUANT_BITS[kind]
        norm = 2 if key_bits < 8 else 0
        head = round_up(ceil_div(keys * key_bits, 8) + norm + ceil_div(values * value_bits, 8) + 4, 2)
    else:
        head = max(1, int((keys + values) * (_VALUE_BYTES_WITH_SCALES.get(kind) or _VALUE_BYTES[kind])))
    # Beside MLA an indexer's keys are FP8, with one float32 scale for 128 values. Else they have 16 bits.
    index = attention.index_head_dim or 0
    index += 4 * ceil_div(index, 128) if attention.is_mla else index
    return max(1, attention.kv_heads // tensor) * head + index


@record
class Group:
    """`count` groups of layers that keep the same tokens."""

    count: int
    block: int
    window: int | None = None
    chunked: bool = False
    state_blocks: int | None = None
    """Recurrent state takes a fixed number of blocks, unless every block's state is kept."""
    weight: Fraction | int = 1
    """What one of its blocks counts for in the capacity that vLLM reports."""
    demand: Demand | None = None
    """The engine's own figures, in place of those above."""

    @property
    def growth(self) -> tuple[int, int]:
        """A long request takes so many more blocks for so many tokens."""
        if self.demand:
            return self.demand.flights[-1].rise, self.demand.flights[-1].width
        return (0 if self.window or self.state_blocks else self.count), self.block

    def blocks(self, context: int, in_flight: int) -> int:
        if self.demand:
            return self.demand.blocks(context)
        if self.state_blocks:
            return self.state_blocks
        if self.window is None:
            return ceil_div(context, self.block)
        if self.chunked:
            return ceil_div(min(self.window + in_flight, context), self.block)
        return ceil_div(min(self.window - 1 + in_flight, context), self.block) + 1


@record
class Layout:
    block_size: int
    stage_bytes: tuple[int, ...]
    """Of one block of the pool, on a GPU of each pipeline stage."""
    groups: tuple[Group, ...]
    checked_bytes: int = 0
    """What the start-up check takes a block for, where that is more than it has."""

    @property
    def block_bytes(self) -> int:
        return max(self.stage_bytes)

    def request_blocks(self, context: int, in_flight: int) -> int:
        return sum(group.count * group.blocks(context, in_flight) for group in self.groups)

    @property
    def bytes_per_token(self) -> float:
        growths = (group.growth for group in self.groups)
        return sum(blocks * self.block_bytes / tokens for blocks, tokens in growths if blocks)

    def reported_tokens(self, blocks: int, context: int, in_flight: int, release: Release) -> int:
        if release in history.CAPACITY_BY_CONTEXT:
            held = sum(each.count * each.weight * each.blocks(context, in_flight) for each in self.groups)
            return int(blocks / ceil(held) * context)  # rounded as vLLM does
        groups = sum(group.count for group in self.groups)
        return blocks // groups * min(group.block for group in self.groups)


@record
class _Cache:
    """All that a layout depends on, so that it is worked out once for each search."""

    release: Release
    layers: tuple[Layer, ...]
    kind: str
    dtype: str
    skipped: frozenset[int]
    block: int
    tensor: int
    stages: tuple[range, ...]
    shards: int
    keeps_windows: bool
    conv_dtype: str
    ssm_dtype: str | None
    state_blocks: int | None
    state_alignment: int


def layout_of(run: Run) -> Layout | None:
    if answer := answer_of(run.request):
        groups = tuple(Group(1, demand.block, demand=demand) for demand in answer.demands)
        return Layout(answer.block_size, tuple(stage.block_bytes for stage in answer.stages), groups)
    model, split = run.request.model, run.request.options.parallel
    if run.k not in _SIZED or not any(layer.cache or layer.state for layer in model.layers):
        return None
    if model.is_compressed and not resolve.is_packed(run.request):
        return None
    state = next((layer.state for layer in model.layers if layer.state), None) if model.is_recurrent else None
    *earlier, last = run.stages
    layers = _with_draft(run)
    return _lay_out(
        _Cache(
            run.request.release,
            layers,
            selection.stored_type(run.k, run.backend),
            run.dtype,
            run.skipped,
            run.base_block,
            split.tensor,
            (*earlier, range(last.start, len(layers))),
            run.shards,
            run.keeps_windows,
            run.conv_dtype,
            run.ssm_dtype,
            *(_state_keeping(run, state) if state else (1, 1)),
        )
    )


def _with_draft(run: Run) -> tuple[Layer, ...]:
    """A draft's layers follow the model's, and each guess lengthens the window of a convolution."""
    model, drafting = run.request.model, run.drafting
    if not drafting:
        return model.layers
    kept = max(1, (Metadata(model.config).optional(*_KERNEL_KEYS) or 4) - 1)

    def widened(layer: Layer) -> Layer:
        if not (state := layer.state):
            return layer
        values = state.conv_values * (kept + drafting.tokens) // kept
        return replace(layer, state=replace(state, conv_values=values))

    wider = {layer: widened(layer) for layer in set(model.layers)}
    return (*(wider[layer] for layer in model.layers), *map(Layer, drafting.layers))


def _state_keeping(run: Run, state: RecurrentState) -> tuple[int | None, int]:
    """The blocks of state that a request holds, and what the block size must be a multiple of."""
    guesses = run.drafting.tokens if run.drafting else 0
    if not run.caches_prefixes:
        return 1 + guesses, 1
    if run.keeps_every_state:
        return None, Metadata(run.request.model.config).optional("chunk_size", "mamba_chunk_size") or 128
    is_first_mamba = run.request.model.config.get("mamba_n_groups") == 0
    is_early = state.kind in ("mamba", "gated-delta") and not is_first_mamba
    if run.request.release in (history.STATE_CHECKPOINTS if is_early else history.CHECKPOINTS_OF_ANY_STATE):
        return 3 + guesses, 64 if state.kind == "gated-delta" else 1
    return 2 + guesses, 1


@lru_cache(maxsize=32)
def _lay_out(cache: _Cache) -> Layout:
    if any(layer.cache and layer.cache.compression for layer in cache.layers):
        packed = compressed.packed(cache.layers, cache.stages, cache.release)
        groups = tuple(Group(count, *table, weight=weight) for table, count, weight in packed.groups)
        return Layout(
            compressed.BLOCK, (packed.block_bytes,) * len(cache.stages), groups, packed.checked_bytes
        )
    windows_kept = cache.keeps_windows or len({each.cache.window for each in cache.layers if each.cache}) < 2
    pages: dict[int, tuple[int | None, bool, int]] = {}
    for at, layer in enumerate(cache.layers):
        if attention := layer.cache:
            is_local = windows_kept and (
                cache.release in history.CHUNKED_LAYERS_KEEP_WINDOW or not attention.chunked
            )
            size = token_bytes(attention, cache.dtype if at in cache.skipped else cache.kind, cache.tensor)
            pages[at] = (attention.window, attention.chunked, size) if is_local else (None, False, size)
    states = [layer.state for layer in cache.layers if layer.state]
    if not states and len({page[:2] for page in pages.values()}) == 1:
        window, chunked, _ = next(iter(pages.values()))
        sizes = tuple(
            cache.block * sum(pages[at][2] for at in stage if at in pages) for stage in cache.stages
        )
        return Layout(cache.block, sizes, (Group(1, cache.block * cache.shards, window, chunked),))
    return _grouped(cache, pages, states)


def _state_bytes(cache: _Cache, state: RecurrentState) -> int:
    conv, ssm = _VALUE_BYTES[cache.conv_dtype], _VALUE_BYTES[cache.ssm_dtype or cache.conv_dtype]
    return ceil_div(state.conv_values * conv + state.ssm_values * ssm, cache.tensor)


def _grouped(
    cache: _Cache, pages: dict[int, tuple[int | None, bool, int]], states: list[RecurrentState]
) -> Layout:
    sizes = [size for _, _, size in pages.values()]
    primary = max((pages[at][2] for at in pages if at not in cache.skipped), default=max(sizes, default=0))
    state_page = max((_state_bytes(cache, state) for state in states), default=0)
    block = cache.block
    if state_page and primary:
        is_mla = any(layer.cache and layer.cache.is_mla for layer in cache.layers)
        block = round_up(ceil_div(state_page, primary), lcm(max(block, 128 * is_mla), cache.state_alignment))
    # From 0.25 a skipped sliding layer gets shorter blocks. Before, the quantized layers got longer ones.
    shrinks = bool(cache.skipped) and cache.release in history.SKIPPED_WINDOWS_SHRINK
    if shrinks and cache.kind in _TURBOQUANT_BITS and not states:
        # vLLM asks the backend of the first layer, which is skipped, and so counts a byte for each value.
        attentions = filter(None, (layer.cache for layer in cache.layers))
        primary = max(token_bytes(each, "fp8_e4m3", cache.tensor) for each in attentions)
    if shrinks and primary:
        block = round_up(max(block, ceil_div(max(sizes) * _SMALLEST_KERNEL_BLOCK, primary)), cache.block)
    counted = [
        size for at, (window, _, size) in pages.items() if not (shrinks and window and at in cache.skipped)
    ]
    page = max(state_page, block * max([primary, *counted]))

    def block_of(size: int) -> int:
        if size * block > page:
            return page // size // _SMALLEST_KERNEL_BLOCK * _SMALLEST_KERNEL_BLOCK
        return page // size if page % (size * block) == 0 else block

    buckets: dict[tuple[int | None, bool, int] | None, list[int]] = defaultdict(list)
    for at, layer in enumerate(cache.layers):
        if at in pages:
            buckets[pages[at]].append(at)
        if layer.state:
            buckets[None].append(at)
    counts = [len(layers) for layers in buckets.values()]
    slack = 1.5 if cache.release in history.WIDER_GROUP_PADDING else 1.25
    width = max(counts) if max(counts) < min(counts) * slack else min(counts)
    groups, members = [], []
    for kind, layers in buckets.items():
        count = ceil_div(len(layers), width)
        members += [layers[first::count] for first in range(count)]
        if kind:
            window, chunked, size = kind
            groups.append(Group(count, block_of(size) * (1 if window else cache.shards), window, chunked))
        else:
            groups.append(Group(count, block, state_blocks=cache.state_blocks))
    widths = (max(sum(at in stage for at in each) for each in members) for stage in cache.stages)
    return Layout(block, tuple(each * page for each in widths), tuple(groups))
