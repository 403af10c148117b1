"""The cells that llama.cpp allocates, and their bytes (src/llama-kv-cache*.cpp). All of it is exact."""

from kvserve.backends.llamacpp import history
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.core.records import record
from kvserve.core.settings import Settings
from kvserve.core.units import ceil_div, round_up
from kvserve.model.description import INDEXED_COMPRESSION, Attention, Layer, Model
from kvserve.model.quirks import Quirk

BLOCK = 32
BLOCK_BYTES = {
    "f32": 128,
    "f16": 64,
    "bf16": 64,
    "fp8_e4m3": 32,
    "q8_0": 34,
    "q5_1": 24,
    "q5_0": 22,
    "q4_1": 20,
    "q4_0": 18,
    "iq4_nl": 18,
}

_CELL_PADDING = 256
_UNFUSED_CELL_PADDING = 32
_STATE_VALUE_BYTES = 4
_LEAST_ROTATION = 64


@record
class Cells:
    streams: int
    """Separate caches: one for each slot, or one that the slots share."""
    full: int
    window: int
    """Cells of one stream, in a full and in a sliding-window layer."""
    chunk: int

    @property
    def total(self) -> int:
        return self.streams * self.full


def is_quantized(kind: str) -> bool:
    """It is stored in blocks with a scale. FP8 is not."""
    return "q" in kind


def ggml_name(kind: str) -> str:
    return kind.replace("fp8", "f8")


def window_of(model: Model) -> int:
    if model.has(Quirk.LLAMACPP_IGNORES_WINDOW):
        return 0
    return max((attention.window or 0 for attention in model.attentions), default=0)


def count_cells(runtime: Runtime, settings: Settings) -> Cells:
    asked, pads_whole = settings.context * settings.concurrency, runtime.release in history.PADS_WHOLE_CONTEXT
    padding = _CELL_PADDING if settings.flash_attention is not False or pads_whole else _UNFUSED_CELL_PADDING
    streams = (
        runtime.slots if runtime.release in history.CACHE_FOR_EACH_SLOT and not runtime.shares_pool else 1
    )
    each = round_up(asked, padding) // streams if pads_whole else ceil_div(asked, streams)
    full = round_up(max(each, 1), padding) + runtime.corrections.cells
    chunk, window = min(runtime.chunk, asked), window_of(runtime.model)
    if window and not runtime.full_window:
        # A compressed cache gives each slot a stream of its own, even of a pool that they share.
        sharing = 1 if runtime.model.is_compressed else runtime.slots // streams
        window = min(full, round_up(window * sharing + chunk, padding))
    return Cells(streams, full, full if window and runtime.full_window else window, chunk)


def value_width(runtime: Runtime, attention: Attention) -> int:
    """Values of V in one cell. MLA reads its values out of K, but older builds stored them again."""
    if attention.latent_rank is not None:
        return 0 if runtime.release in history.MLA_STORES_ONLY_KEYS else attention.latent_rank
    return attention.kv_heads * attention.v_head_dim


def cell_bytes(runtime: Runtime, settings: Settings) -> list[float]:
    """For each layer, the bytes of one cell."""
    model = runtime.model
    key_bytes, value_bytes = BLOCK_BYTES[settings.k] / BLOCK, BLOCK_BYTES[settings.v] / BLOCK
    # Without flash attention V is stored transposed, and every layer gets the width of the widest.
    is_padded = settings.flash_attention is False and runtime.release in history.PADS_UNFUSED_VALUES
    least = max((value_width(runtime, each) for each in model.attentions), default=0) if is_padded else 0
    keeps_indexers = runtime.release in history.INDEXER_CACHE

    def size(layer: Layer) -> float:
        keys = values = 0
        if cache := layer.cache:
            keys, values = cache.kv_heads * cache.head_dim, max(least, value_width(runtime, cache))
        if (own := layer.attention) and own.index_head_dim and keeps_indexers and not own.compression:
            keys += own.index_head_dim
            # An indexer has no values, but only a hybrid's cache knows to leave them out.
            values += 0 if model.is_recurrent else own.v_head_dim
        return keys * key_bytes + values * value_bytes

    return [size(layer) for layer in model.layers]


def layer_bytes(runtime: Runtime, cells: Cells, each_cell: list[float]) -> list[float]:
    """For each layer, its cache and its recurrent state, which is f32 whatever the cache types."""
    sizes = []
    streams = runtime.slots if runtime.model.is_compressed else cells.streams
    rest = runtime.corrections.cell_bytes * cells.total / max(1, len(each_cell))
    for layer, cell, state in zip(runtime.model.layers, each_cell, state_bytes(runtime), strict=True):
        slides = cells.window and layer.attention and layer.attention.window
        size = cell * streams * (cells.window if slides else cells.full)
        if layer.attention and layer.attention.compression:
            size += runtime.slots * _compressed_bytes(layer.attention, cells, cell)
        sizes.append(size + state + rest)
    return sizes


def state_bytes(runtime: Runtime) -> list[int]:
    each = runtime.slots * _STATE_VALUE_BYTES
    states = (layer.state for layer in runtime.model.layers)
    return [each * (state.conv_values + state.ssm_values) if state else 0 for state in states]


def _compressed_bytes(attention: Attention, cells: Cells, cell: float) -> float:
    """One slot's pooled entries, and the keys and scores of the tokens that wait to be pooled."""
    ratio, width = attention.compression or 1, attention.head_dim + (attention.index_head_dim or 0)
    entries = round_up(ceil_div(cells.full, ratio), _CELL_PADDING)
    overlap = 2 if ratio == INDEXED_COMPRESSION else 1
    return width * (entries * cell / attention.head_dim + 2 * _STATE_VALUE_BYTES * ratio * overlap**2)


def rotation_bytes(runtime: Runtime) -> int:
    """The matrices that rotate quantized keys and values, of which 1.0 keeps a pair for each layer."""
    if runtime.release not in history.ROTATIONS_FOR_EACH_LAYER:
        return 0
    values = 0
    for layer in runtime.model.layers:
        if cache := layer.cache:
            power_of_two = cache.head_dim & -cache.head_dim
            if is_quantized(runtime.k) and power_of_two >= _LEAST_ROTATION:
                values += power_of_two**2
            if is_quantized(runtime.v) and cache.v_head_dim and cache.v_head_dim % _LEAST_ROTATION == 0:
                values += _LEAST_ROTATION**2
        # The indexers of sparse MLA rotate their keys whatever the type.
        if (own := layer.attention) and own.index_head_dim and (own.is_mla or is_quantized(runtime.k)):
            values += (own.index_head_dim & -own.index_head_dim) ** 2
    return 4 * values
