"""What llama.cpp takes besides weights and cache. These are fits to measurements, so they are spans.

The terms come from runs of 1.0 and b7700 on an H100, and from public logs of other cards.
"""

from typing import NamedTuple

from kvserve.backends.llamacpp import history, layout
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.core.memory import Span, Unlogged
from kvserve.core.settings import Settings
from kvserve.core.units import MIB
from kvserve.hardware.cuda_context import cuda_context
from kvserve.hardware.machine import Gpu
from kvserve.hardware.vendor import Accelerator
from kvserve.model.description import Model

_CUDA_LIBRARIES = Span(30, 60, 90)
# With the context, by compute capability, for a card that the catalogue lacks.
_CUDA_PROCESS = {(9, 0): Span(500, 590, 610), (8, 6): Span(150, 320, 450), (7, 5): Span(110, 170, 300)}
_OTHER_CUDA_PROCESS = Span(150, 480, 700)
_OTHER_PROCESS = Span(0, 200, 900)
_HOST_PROCESS = Span(20, 150, 400)
# What the first long prompt adds. The likely figure lies between the idle and the busy process.
_DENSE_GROWTH = Span(0, 10, 35)
_EXPERT_GROWTH = Span(0, 55, 120)
_UNFUSED_GROWTH = Span(0, 84, 175)
_PIPELINE_COPIES = 4
# An image encoder's compute buffer in public logs: 121 to 248 with flash attention, 1,132 without.
PROJECTOR_BUFFER = Span(0, 250, 1150) * MIB


class Sizes(NamedTuple):
    hidden: int
    ffn: int
    vocabulary: int


def sizes_of(model: Model) -> tuple[Sizes, Sizes, Sizes]:
    """The least, likely and most. They differ where a shape leaves a size out."""
    width = max((each.heads * min(each.head_dim, 128) for each in model.attentions), default=4096)

    def guess(hidden_share: float, ffn_share: float, vocabulary: int) -> Sizes:
        hidden = model.hidden_size or round(width * hidden_share)
        return Sizes(hidden, model.ffn_size or round(hidden * ffn_share), model.vocab_size or vocabulary)

    return guess(0.4, 1, 32_000), guess(1, 3.5, 152_000), guess(2, 6, 262_144)


def driver(runtime: Runtime, gpu: Gpu) -> Span:
    if runtime.accelerator != Accelerator.CUDA:
        return _OTHER_PROCESS * MIB
    if context := cuda_context(gpu):
        return context + _CUDA_LIBRARIES * MIB
    return _CUDA_PROCESS.get(gpu.capability or (0, 0), _OTHER_CUDA_PROCESS) * MIB


def on_gpu(runtime: Runtime, settings: Settings, cells: layout.Cells, host_layer: int) -> Span | None:
    """`host_layer` is the most bytes of weights that one layer has on the host."""
    model = runtime.model
    if not model.layers:
        return None
    growth = _growth(runtime, settings)
    working = compute_buffer(runtime, settings, cells) + growth * MIB + layout.rotation_bytes(runtime)
    if len(runtime.gpus) > 1:
        working += Span(0, 0, (_PIPELINE_COPIES - 1) * 2 * _mask(settings, cells))
    # For a prompt, one layer at a time is copied from the host: its cache and its weights.
    keeps_cache = runtime.cache_on_gpu and runtime.gpu_layers > runtime.blocks
    copied = 0 if keeps_cache else round(max(layout.cell_bytes(runtime, settings)) * cells.total)
    return working + Span(0, copied // 2, copied + host_layer)


def _growth(runtime: Runtime, settings: Settings) -> Span:
    if settings.flash_attention is False:
        return _UNFUSED_GROWTH
    return _EXPERT_GROWTH if runtime.model.experts or not runtime.model.layers else _DENSE_GROWTH


def unlogged(runtime: Runtime, settings: Settings) -> Unlogged:
    if not runtime.gpus:
        return Unlogged(_HOST_PROCESS.high * MIB, 0)
    is_pooled = (
        settings.flash_attention is not False and runtime.release not in history.RESERVES_CONVERTED_CACHE
    )
    pooled = _converted(runtime, layout.count_cells(runtime, settings)) if is_pooled else 0
    busy = _growth(runtime, settings).high * MIB + pooled
    return Unlogged(driver(runtime, runtime.request.gpus[0]).high, busy)


def on_host(runtime: Runtime, settings: Settings, cells: layout.Cells) -> Span | None:
    if not runtime.model.layers:
        return None
    compute = compute_buffer(runtime, settings, cells)
    # Pages that no prompt touches are never resident. A BLAS build has a second buffer.
    return Span(0, compute.likely, 2 * compute.high) + _HOST_PROCESS * MIB


def compute_buffer(runtime: Runtime, settings: Settings, cells: layout.Cells) -> Span:
    least, likely, most = sizes_of(runtime.model)
    low = _compute(runtime, settings, cells, least, fills=False)
    high = _compute(runtime, settings, cells, most, fills=True)
    high = round(high * (1.25 if runtime.reserves_logits else 1.1)) + 40 * MIB
    return Span(round(low * 0.85), _compute(runtime, settings, cells, likely, fills=True), high)


def _mask(settings: Settings, cells: layout.Cells) -> int:
    """f16 with flash attention and f32 without."""
    return (4 if settings.flash_attention is False else 2) * cells.chunk * (cells.full + cells.window)


def _compute(runtime: Runtime, settings: Settings, cells: layout.Cells, sizes: Sizes, *, fills: bool) -> int:
    attentions, chunk = runtime.model.attentions, cells.chunk
    is_fused = settings.flash_attention is not False
    queries = max([sizes.hidden, *(each.heads * each.head_dim for each in attentions)])
    scores = 0 if is_fused else 4 * cells.full * chunk * max((each.heads for each in attentions), default=0)
    # Other backends may read a quantized cache in place, so the least that they take has no copy.
    copies = fills or runtime.accelerator not in (Accelerator.VULKAN, Accelerator.METAL, Accelerator.SYCL)
    converted = _converted(runtime, cells) if is_fused and runtime.gpus and copies else 0
    # Older builds take that memory from a pool as the context fills, on top of the reserved buffer.
    is_reserved = runtime.release in history.RESERVES_CONVERTED_CACHE
    reserved, pooled = (converted, 0) if is_reserved else (0, converted * fills)
    feed_forward = 4 * chunk * (3 * sizes.ffn + 4 * sizes.hidden)
    mask = _mask(settings, cells)
    # Older builds first hold the mask in f32, and cast it.
    uncast = 2 * mask if is_fused and copies and not is_reserved else 0
    layer = mask + max(feed_forward, scores + reserved + uncast + 20 * chunk * queries)
    logits = 4 * chunk * (sizes.vocabulary + sizes.hidden) if runtime.reserves_logits else 0
    return max(layer, logits) + pooled


def _converted(runtime: Runtime, cells: layout.Cells) -> int:
    """The prefill kernels read f16, so they get a copy of one layer's cache."""
    most = 0
    for each in runtime.model.attentions:
        keys = each.kv_heads * each.head_dim if runtime.k != "f16" else 0
        values = layout.value_width(runtime, each) if runtime.v != "f16" else 0
        most = max(most, (cells.window if each.window and cells.window else cells.full) * (keys + values))
    return 2 * cells.streams * most
