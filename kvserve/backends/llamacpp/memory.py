"""The memory of each device under llama.cpp, and whether the fullest one holds its share."""

from collections.abc import Iterable
from dataclasses import replace

from kvserve.backends.llamacpp import companions, layout, overheads, weights
from kvserve.backends.llamacpp.resolve import EVERY_LAYER, Runtime
from kvserve.backends.llamacpp.split import Split, balance, layers_on_gpu, split_layers
from kvserve.core.memory import Memory, Place, Role, Span
from kvserve.core.observation import Buffers
from kvserve.core.settings import Settings


def predict(runtime: Runtime, settings: Settings) -> Memory:
    devices = predict_devices(runtime, settings)
    fullest = max(devices, key=_fullness)
    # Other split modes have buffers that span the GPUs.
    is_exact = runtime.model.tensors and runtime.gpus and runtime.split_mode in ("layer", "none")
    if not is_exact or any(runtime.corrections) or fullest.kv_bytes is None or fullest.is_partly_unsized:
        return fullest
    return replace(fullest, buffers=tuple(filter(any, map(_buffers, devices))))


def predict_devices(runtime: Runtime, settings: Settings) -> list[Memory]:
    """One for each GPU that gets tensors, or one for the host."""
    if not runtime.gpus:
        return [_on_host(runtime, settings)]
    split = split_layers(runtime, balanced_layers(runtime, settings) or runtime.shares)
    devices = enumerate(_on_gpus(runtime, settings, split))
    return [device for gpu, device in devices if split.uses(gpu) or _holds_weights(device)]


def held_on_gpus(runtime: Runtime, settings: Settings) -> list[Span]:
    """A GPU that gets no tensors may still get a context."""
    split = split_layers(runtime, balanced_layers(runtime, settings) or runtime.shares)
    return [
        device.held if split.uses(gpu) or _holds_weights(device) else replace(device.held, low=0, likely=0)
        for gpu, device in enumerate(_on_gpus(runtime, settings, split))
    ]


def balanced_layers(runtime: Runtime, settings: Settings) -> tuple[int, ...]:
    """For each GPU, where kvserve chooses. The engine's own split takes all layers for equally large."""
    if not runtime.balances:
        return ()
    split, offloaded = split_layers(runtime, ()), layers_on_gpu(runtime)
    placed = weights.place(runtime, split)
    cached = [*caches(runtime, settings), *[0.0] * runtime.blocks]
    devices, rooms = _on_gpus(runtime, settings, split), []
    for gpu in runtime.positions:
        device = devices[gpu]
        if not (placed and device.budget_bytes and device.required):
            return ()
        sizes = [size + cached[at] * runtime.cache_on_gpu for at, size in enumerate(placed.by_layer)]
        rooms.append(device.budget_bytes - device.required.high + split.of_layers(gpu, sizes))
    return balance(sizes[offloaded.start : offloaded.stop], rooms)


def _holds_weights(device: Memory) -> bool:
    return bool(device.weights and device.weights.likely)


def _buffers(device: Memory) -> Buffers:
    """The log names no buffer for a projector."""
    sizes = (
        part.size.likely
        for part in device.parts
        if part.size and (part.role, part.place) == (Role.WEIGHTS, Place.GPU) and part.name != "projector"
    )
    return Buffers(sum(sizes), device.kv_needed_bytes or 0)


def _fullness(memory: Memory) -> tuple[bool, bool, bool, float]:
    needed = memory.required.high if memory.required else 0
    fits = memory.fits
    return memory.cache_too_small, fits is False, fits is None, needed - (memory.budget_bytes or 0)


def caches(runtime: Runtime, settings: Settings) -> list[float]:
    cells = layout.count_cells(runtime, settings)
    return layout.layer_bytes(runtime, cells, layout.cell_bytes(runtime, settings))


def _whole(runtime: Runtime, settings: Settings, cells: layout.Cells) -> Memory:
    """The figures that are the same on every device."""
    layers = runtime.model.layers
    growing = (
        cell
        for cell, layer in zip(layout.cell_bytes(runtime, settings), layers, strict=True)
        if not (layer.attention and layer.attention.window and cells.window and not runtime.full_window)
    )
    return Memory(
        place=Place.GPU if runtime.gpus else Place.HOST,
        kv_is_fixed=True,
        capacity_tokens=cells.total,
        bytes_per_token=sum(growing) + runtime.corrections.cell_bytes if layers else None,
    )


def _on_gpus(runtime: Runtime, settings: Settings, split: Split) -> list[Memory]:
    model, cells = runtime.model, layout.count_cells(runtime, settings)
    cached, placed = caches(runtime, settings), weights.place(runtime, split)
    whole = _whole(runtime, settings, cells)
    whole = whole.with_host_part("prefixes", Role.CACHE, _given_offload(runtime, settings))
    on_host = split.on_host(cached) if runtime.cache_on_gpu else sum(cached)
    whole = whole.with_host_part("cache", Role.CACHE, round(on_host))
    whole = _with_host_weights(runtime, whole, placed) if placed else whole
    working = overheads.on_gpu(runtime, settings, cells, placed.widest_on_host if placed else 0)
    may_stay_off = not model.layers and (runtime.gpu_layers < EVERY_LAYER or bool(runtime.overrides))
    loads, devices = list(companions.loads(runtime, settings, split)), []
    for at, gpu in enumerate(runtime.request.gpus):
        size = placed.gpus[at] if placed and not runtime.moves_weights else None
        size = size and size + max(-size.low, dict(runtime.corrections.weights).get(at, 0))
        device = (
            replace(whole, budget_bytes=_budget(runtime, gpu.total_bytes, gpu.free_bytes))
            .with_weights(replace(size, low=0) if size and may_stay_off else size)
            .with_overhead(working and working + overheads.driver(runtime, gpu))
        )
        device = _with_cache(runtime, device, split.of_layers(at, cached) if runtime.cache_on_gpu else 0)
        device = _with_loads(runtime, device, loads, at)
        device = _sharing_ram(device, gpu.nominal_bytes) if gpu.unified else device
        devices.append(replace(device, may_be_less=True) if runtime.moves_weights else device)
    return devices


def _given_offload(runtime: Runtime, settings: Settings) -> int:
    """A build that has no prompt cache in RAM takes none, whatever the profile gives."""
    return runtime.request.options.kv_cache.given_offload if settings.offload_bytes else 0


def _sharing_ram(device: Memory, ram: int | None) -> Memory:
    """What stays on the host comes out of the same memory."""
    if ram is None or device.budget_bytes is None:
        return device
    on_host = sum(part.size.low for part in device.parts if part.size and part.place is Place.HOST)
    return replace(device, budget_bytes=max(0, min(device.budget_bytes, ram - on_host)))


def _with_host_weights(runtime: Runtime, whole: Memory, placed: weights.Placed) -> Memory:
    """Of mapped embeddings and experts, a token reads few pages, and the rest can stay on disk."""
    if runtime.moves_weights:
        return whole.with_part("weights", Role.WEIGHTS, None, Place.HOST)
    inputs, experts = (
        replace(size, low=0) if runtime.maps_weights else size for size in (placed.inputs, placed.experts)
    )
    for name, size in (("weights", inputs + placed.others), ("experts", experts)):
        whole = whole.with_part(name, Role.WEIGHTS, size, Place.HOST) if size.likely else whole
    return whole


def _on_host(runtime: Runtime, settings: Settings) -> Memory:
    model, machine, cells = runtime.model, runtime.request.machine, layout.count_cells(runtime, settings)
    size = Span.around(model.weights.total_bytes, model.weights.error) if model.weights else None
    # Mapped experts are read from disk as they are needed. A dense model needs every page for every token.
    if size and model.experts and runtime.maps_weights:
        size = replace(size, low=0)
    budget = _budget(runtime, machine.ram_bytes, machine.free_ram_bytes)
    host = replace(_whole(runtime, settings, cells), budget_bytes=budget)
    host = host.with_weights(size).with_overhead(overheads.on_host(runtime, settings, cells))
    # Offloaded prefixes take their room only as they come.
    if offload := _given_offload(runtime, settings):
        host = host.with_part("prefixes", Role.OVERHEAD, Span(0, 0, offload))
    host = _with_cache(runtime, host, sum(caches(runtime, settings)))
    return _with_loads(runtime, host, companions.loads(runtime, settings, split_layers(runtime, ())))


def _with_loads(
    runtime: Runtime, memory: Memory, loads: Iterable[companions.Load], gpu: int | None = None
) -> Memory:
    for name, role, on_host, on_gpus in loads:
        own = on_host if gpu is None else on_gpus[gpu] if gpu < len(on_gpus) else None
        if own and own.likely:
            memory = memory.with_part(name, role, own)
            if role is Role.CACHE and memory.kv_needed_bytes is not None:
                memory = replace(memory, kv_needed_bytes=memory.kv_needed_bytes + own.likely)
        if gpu is not None and on_host.likely:
            memory = memory.with_part(name, role, on_host, Place.HOST)
    return memory.with_part("companions", Role.UNSIZED, None) if runtime.has_unsized_companion else memory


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
