"""Where llama.cpp puts weights, cache and working memory, and whether the fullest device holds them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from kvserve.backends.llamacpp import history, layout, overheads
from kvserve.backends.llamacpp.resolve import EVERY_LAYER, Runtime
from kvserve.core.memory import Memory, Place, Role, Span
from kvserve.core.settings import Settings
from kvserve.hardware.machine import Gpu
from kvserve.model.description import Model, Weights
from kvserve.model.metadata import Metadata

# Bytes for one value of an embedding matrix: Q2_K, the usual Q4_K, and 16 bits.
_LEAST_VALUE_BYTES, _USUAL_VALUE_BYTES, _MOST_VALUE_BYTES = 0.32, 0.5625, 2.0


def predict(runtime: Runtime, settings: Settings) -> Memory:
    return max(predict_devices(runtime, settings), key=_fullness)


def predict_devices(runtime: Runtime, settings: Settings) -> list[Memory]:
    """One for each GPU that gets layers, or one for the host."""
    model, options = runtime.model, runtime.request.options
    cells = layout.count_cells(runtime, settings)
    each_cell = layout.cell_bytes(runtime, settings)
    caches = layout.layer_bytes(runtime, cells, each_cell)
    growing = (
        cell
        for cell, layer in zip(each_cell, model.layers, strict=True)
        if not (layer.attention and layer.attention.window and cells.window and not runtime.full_window)
    )
    whole = Memory(
        place=Place.GPU if runtime.gpus else Place.HOST,
        kv_is_fixed=True,
        capacity_tokens=cells.total,
        bytes_per_token=sum(growing) if model.layers else None,
    )
    if not runtime.gpus:
        host = _with_cache(runtime, _on_host(runtime, settings, cells, whole), sum(caches))
        return [_with_projector(runtime, host)]
    shares = _layer_shares(runtime)
    left = [1 - sum(column) for column in zip(*shares, strict=True)]
    on_host = _weighted(caches, left) if runtime.cache_on_gpu else sum(caches)
    whole = whole.with_host_part("prefixes", Role.CACHE, options.kv_cache.given_offload)
    whole = whole.with_host_part("cache", Role.CACHE, round(on_host))
    # Mapped experts are read from disk as they are needed.
    if model.weights and not (model.experts and runtime.maps_weights):
        whole = whole.with_host_part("weights", Role.WEIGHTS, _weights(model, model.weights, left).likely)
        whole = whole.with_part("weights", Role.WEIGHTS, None, Place.HOST) if runtime.moves_to_host else whole
    working = overheads.on_gpu(runtime, settings, cells)
    may_stay_off = runtime.moves_weights or (not model.layers and runtime.gpu_layers < EVERY_LAYER)
    devices = []
    for gpu, share in zip(runtime.gpus, shares, strict=True):
        weights = _weights(model, model.weights, share) if model.weights else None
        device = (
            replace(whole, budget_bytes=_budget(runtime, gpu.total_bytes, gpu.free_bytes))
            .with_weights(replace(weights, low=0) if weights and may_stay_off else weights)
            .with_overhead(working and working + overheads.driver(runtime, gpu))
        )
        kept = _weighted(caches, share) if runtime.cache_on_gpu else 0
        devices.append(_with_cache(runtime, device, kept))
    used = [device for device, share in zip(devices, shares, strict=True) if any(share)]
    return [_with_projector(runtime, device) for device in used[:1]] + used[1:]


def layers_on_gpu(runtime: Runtime) -> range:
    """The last ones. The number after the model's last layer is the output matrix."""
    model = runtime.model
    # Layers for multi-token prediction come last, and count although they stay idle.
    idle = Metadata(model.config).optional("nextn_predict_layers") or 0
    count, wanted = len(model.layers), max(1, runtime.gpu_layers - idle)
    first = max(0, count + (runtime.release in history.OUTPUT_IS_FIRST_OFFLOADED) - wanted)
    return range(first, min(count + 1, first + wanted) if runtime.gpus else first)


def _fullness(memory: Memory) -> tuple[bool, bool, bool, float]:
    needed = memory.required.high if memory.required else 0
    fits = memory.fits
    return memory.cache_too_small, fits is False, fits is None, needed - (memory.budget_bytes or 0)


def _on_host(runtime: Runtime, settings: Settings, cells: layout.Cells, whole: Memory) -> Memory:
    model, machine = runtime.model, runtime.request.machine
    weights = Span.around(model.weights.total_bytes, model.weights.error) if model.weights else None
    # Mapped experts are read from disk as they are needed. A dense model needs every page for every token.
    if weights and model.experts and runtime.maps_weights:
        weights = replace(weights, low=0)
    working = overheads.on_host(runtime, settings, cells)
    host = replace(whole, budget_bytes=_budget(runtime, machine.ram_bytes, machine.free_ram_bytes))
    host = host.with_weights(weights).with_overhead(working)
    # Offloaded prefixes take their room only as they come.
    offload = runtime.request.options.kv_cache.given_offload
    return host.with_part("prefixes", Role.OVERHEAD, Span(0, 0, offload)) if offload else host


def _with_projector(runtime: Runtime, first: Memory) -> Memory:
    """The repository's image encoder goes whole to the first device."""
    size = runtime.request.source.projector_bytes
    if not size or (runtime.gpus and not runtime.projector_on_gpu):
        return first.with_host_part("projector", Role.WEIGHTS, size)
    first = first.with_part("projector", Role.WEIGHTS, size)
    return first.with_part("projector's buffer", Role.OVERHEAD, overheads.PROJECTOR_BUFFER)


def _budget(runtime: Runtime, total: int | None, free: int | None) -> int | None:
    fraction = runtime.request.options.memory_fraction
    share = int(fraction * total) if fraction and total else None
    return min((limit for limit in (total, free, share) if limit is not None), default=None)


def _with_cache(runtime: Runtime, memory: Memory, size: float) -> Memory:
    if not runtime.model.layers:
        return memory.with_cache(None)
    needed, allowed = round(size), runtime.request.options.kv_cache.size
    if not isinstance(allowed, int) or needed <= allowed:
        return replace(memory.with_cache(needed), kv_needed_bytes=needed)
    tokens = (memory.capacity_tokens or 0) * allowed // needed
    return replace(memory.with_cache(allowed), kv_needed_bytes=needed, capacity_tokens=tokens)


def _layer_shares(runtime: Runtime) -> list[list[float]]:
    """For each GPU, its share of each layer and of the output matrix (src/llama-model.cpp)."""
    count, offloaded = len(runtime.model.layers) + 1, layers_on_gpu(runtime)
    parts = _parts(runtime.gpus, runtime.shares)
    if runtime.split_mode in ("row", "tensor") or not runtime.model.layers:
        return [[part * (at in offloaded) for at in range(count)] for part in parts]
    ends = list(accumulate(parts))[:-1]
    shares = [[0.0] * count for _ in parts]
    for position, at in enumerate(offloaded):
        shares[bisect_right(ends, position / len(offloaded))][at] = 1.0
    return shares


def _parts(gpus: Sequence[Gpu], given: Sequence[float]) -> list[float]:
    parts = [*given, *[0.0] * len(gpus)][: len(gpus)]
    if not any(parts):
        free = [float(gpu.free_bytes or 0) for gpu in gpus]
        parts = free if all(free) else [1.0] * len(gpus)
    return [part / sum(parts) for part in parts]


def _weighted(sizes: Sequence[float], shares: Sequence[float]) -> float:
    return sum(size * share for size, share in zip(sizes, shares, strict=False))


def _weights(model: Model, weights: Weights, shares: Sequence[float]) -> Span:
    """The input embedding stays on the host. Where it is the output matrix too, a copy goes along."""
    count, total = len(model.layers), weights.total_bytes
    embedding = _embedding(model, weights)
    if weights.layer_bytes and count:
        in_layers = weights.layer_bytes[:count]
        # Other tensors, such as Gemma's per-layer embeddings, may stay on the host.
        output = weights.output_bytes or embedding.likely
        rest = total - (weights.output_bytes or 0) - embedding.likely
        certain = round(_weighted(in_layers, shares) + output * shares[-1])
        others, doubtful = (
            round((rest - sum(sizes)) * shares[-1]) for sizes in (weights.layer_bytes, in_layers)
        )
        return Span(certain, certain + others, certain + doubtful)
    in_layers_share = sum(shares[:-1]) / count if count else shares[-1]
    matrices = 1 if model.tied_embeddings else 2
    sizes = sorted(
        (total - matrices * matrix) * in_layers_share + matrix * shares[-1]
        for matrix in (embedding.low, embedding.likely, embedding.high)
    )
    return Span(round(sizes[0] * (1 - weights.error)), round(sizes[1]), round(sizes[2] * (1 + weights.error)))


def _embedding(model: Model, weights: Weights) -> Span:
    if weights.embedding_bytes is not None:
        return Span.exactly(weights.embedding_bytes)
    least, usual, most = (size.vocabulary * size.hidden for size in overheads.sizes_of(model))
    sizes = (least * _LEAST_VALUE_BYTES, usual * _USUAL_VALUE_BYTES, most * _MOST_VALUE_BYTES)
    return Span(*(min(round(size), weights.total_bytes // 3) for size in sizes))
