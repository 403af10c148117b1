"""SGLang's memory. Its pool is `fraction x free memory - weights`; all else comes on top, unmeasured."""

from dataclasses import dataclass, replace
from math import floor

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history, overheads
from kvserve.backends.sglang.kernels import is_on_amd
from kvserve.backends.sglang.layout import Layout, Pool, layout_of, stages, with_spare
from kvserve.backends.sglang.resolve import Run
from kvserve.core.memory import Memory, Place, Role, Span
from kvserve.core.units import round_up
from kvserve.hardware.vendors import vendor_of

_AITER_FACTOR = 0.85


@dataclass(frozen=True)
class Sizing:
    memory: Memory
    fraction: float | None
    """SGLang's own: passed, converted or automatic."""
    cap: Pool | None
    """What `kv_cache.size` or a passed flag limits the pools to."""
    lacks_headroom: bool = False


def size_up(run: Run, context: int) -> Sizing:
    request, layout, fraction = run.request, layout_of(run, context), run.static_fraction
    weights, cap = _weights(run), _cap(run, context, layout)
    total, free = _totals(request)
    start = Memory(place=Place.GPU if request.gpus else Place.HOST).with_weights(weights).with_cache(None)
    if not total or free is None:
        memory = _with_cache(start.with_overhead(None), run, layout, cap, None)
        return Sizing(memory, fraction or request.options.memory_fraction, cap)

    before = overheads.before_loading(request)
    usable = max(1, free - before.likely)
    reserved = overheads.ENCODER_CACHES * run.runs_encoder
    loaded = weights.likely + reserved.likely if weights else 0
    share = request.options.memory_fraction
    if not fraction and not share:
        fraction = overheads.automatic_fraction(run, context, cap.tokens if cap else None)
    budget = min(free, (share or 1) * total)
    room = fraction * usable if fraction else budget - before.likely
    running = _running(run, context, layout, cap or (layout.fill(room - loaded) if layout else None))
    runtime = overheads.runtime(run, context, running)
    if fraction is None:
        fraction = max(0.01, floor((budget - before.likely - runtime.likely) / usable * 10**4) / 10**4)
    effective = max(0.0, fraction) * _amd_factor(run, context)
    static = effective * usable
    budget = min(budget, budget if share else static + before.likely + runtime.likely)

    # The runtime term was settled with the fraction, so only what precedes the pool can still move it.
    drift = (before + -before.likely) * min(1.0, effective)
    overhead = drift + reserved + round(max(0, budget - static))
    room_left = max(0, static - loaded) if weights else None
    memory = _with_cache(
        replace(start.with_overhead(overhead), budget_bytes=round(budget)), run, layout, cap, room_left
    )
    if weights is None or memory.kv_bytes is None:
        return Sizing(memory, fraction, cap)
    on_card = (
        replace(memory, budget_bytes=free, kv_is_fixed=True)
        .with_weights(weights if memory.kv_is_fixed else Span.exactly(weights.likely))
        .with_overhead(runtime + reserved.likely + (before if memory.kv_is_fixed else before.likely))
        .with_cache(max(memory.kv_bytes, memory.kv_needed_bytes or 0))
    )
    is_worse = (memory.fits and not on_card.fits) or (memory.fits is None and on_card.fits is False)
    return Sizing(on_card if is_worse else memory, fraction, cap, bool(is_worse))


def _with_cache(
    memory: Memory, run: Run, layout: Layout | None, cap: Pool | None, room: float | None
) -> Memory:
    size = run.request.options.kv_cache.size
    if layout is None:
        return replace(_with_host_parts(memory, run), capacity_tokens=cap.tokens if cap else None)
    pool = None if room is None else layout.fill(room)
    needed, is_fixed = layout.least_room(), False
    if cap and size:
        pool, needed, is_fixed = cap, layout.bytes_of(layout.needed), True
    elif cap and (pool is None or cap.tokens <= max(pool.tokens, layout.needed.tokens - 1)):
        # A passed cap only ever lowers the pool, and leaves the states as they are.
        pool = Pool(cap.tokens, pool.slots if pool else layout.slots or layout.needed.slots)
        is_fixed = pool.slots >= layout.needed.slots
        needed = layout.bytes_of(Pool(layout.needed.tokens, pool.slots)) if is_fixed else needed
    allocated = None if pool is None else layout.bytes_of(pool)
    if layout.state and layout.slots and layout.slots < layout.needed.slots and allocated is not None:
        needed, is_fixed = allocated + (layout.needed.slots - layout.slots) * layout.state, True
    elif isinstance(size, int) and allocated is not None:
        allocated = min(allocated, size)
    return replace(
        _with_host_parts(memory.with_cache(allocated), run),
        kv_needed_bytes=needed,
        kv_is_fixed=is_fixed,
        capacity_tokens=pool.tokens if pool else None,
        bytes_per_token=layout.cell,
    )


def _cap(run: Run, context: int, layout: Layout | None) -> Pool | None:
    size, page = run.request.options.kv_cache.size, run.kernels.page or 1
    if isinstance(size, int):
        return layout.sized(size) if layout else None
    if size is None:
        return Pool(run.token_cap // page * page) if run.token_cap else None
    if layout is None:
        page = run.kernels.page or 128
        return Pool(with_spare(run.request.options.concurrency * round_up(context, page), page))
    slots = (layout.slots or layout.needed.slots) if layout.state else 0
    return Pool(with_spare(layout.needed.tokens, page), slots)


def _totals(request: Request) -> tuple[int | None, int | None]:
    """Every rank takes the figures of the one that has least."""
    if not request.gpus:
        return request.machine.ram_bytes, request.machine.free_ram_bytes
    if any(gpu.total_bytes is None or not vendor_of(gpu).runs_checkpoints for gpu in request.gpus):
        return None, None
    totals = [gpu.total_bytes or 0 for gpu in request.gpus]
    frees = [gpu.free_bytes for gpu in request.gpus if gpu.free_bytes is not None]
    return min(totals), min(frees + totals)


def honours_fraction(request: Request) -> bool:
    """A variable can keep aiter from lowering the fraction."""
    return bool(request.options.memory_fraction) and request.release in history.HONOURS_FRACTION_ON_AMD


def _amd_factor(run: Run, context: int) -> float:
    is_aiter = run.kernels.main == "aiter" or (is_on_amd(run.request) and run.kernels.main is None)
    return _AITER_FACTOR if is_aiter and context > 8192 and not honours_fraction(run.request) else 1.0


def _weights(run: Run) -> Span | None:
    request, model, split = run.request, run.request.model, run.request.options.parallel
    if model.weights is None:
        return None
    whole = Span.around(model.weights.total_bytes, model.weights.error)
    widths = [4 if dtype == "f32" else 2 for dtype in (model.dtype, run.dtype)]
    if not (model.weight_type or model.quantization):
        whole *= widths[1] / widths[0]
        if run.quantizes_weights:
            whole = Span(whole.low // 4, whole.likely * 6 // 10, whole.high)
    if model.weight_type == "mxfp4" and request.gpus:
        # The kernels pad the experts: gpt-oss-20b took 1.17 times its files.
        hidden = model.hidden_size or 256
        padded = (round_up(hidden, 256) / hidden) ** 2
        whole = Span(whole.low, round(whole.likely * min(padded, 1.2)), round(whole.high * 1.2))
    if model.multimodal or model.config.keys() & {"num_nextn_predict_layers", "mtp_num_hidden_layers"}:
        whole = replace(whole, low=round(whole.low * 0.96))  # files hold parts that may not be loaded
    if not request.gpus:
        return whole
    share = 1 / split.pipeline
    if split.pipeline > 1 and model.layers:
        matrix = 2 * (model.vocab_size or 0) * (model.hidden_size or 0) / max(1, whole.likely)
        layers = len(stages(request)[-1]) / len(model.layers)
        share = min(1.0, layers * max(0.0, 1 - 2 * matrix) + matrix)
    part = whole * (share / split.tensor)
    if split.tensor > 1:
        part = replace(part, high=round(part.high * 1.03))  # norms, routers and latents are on every GPU
    kept = (max(0, size - run.offloaded_weights) for size in (part.low, part.likely, part.high))
    return Span(*kept) + overheads.LOADING


def _running(run: Run, context: int, layout: Layout | None, pool: Pool | None) -> int:
    cap = run.running_cap
    if pool is None:
        return cap or 2048
    usual = max(2048, min(4096, pool.tokens * 512 // context))
    running = min(run.per_replica(cap) if cap else usual, pool.tokens // 2)
    if layout and layout.state and pool.slots:
        return min(running, pool.slots // run.slots_per_request)
    return running


def _with_host_parts(memory: Memory, run: Run) -> Memory:
    tier = run.offload_gb * 10**9 or (run.offload_ratio or 0) * (memory.kv_bytes or 0)
    weights = run.request.model.weights.total_bytes if run.request.model.weights else 0
    memory = memory.with_host_part("prefixes", Role.CACHE, round(tier * run.local_workers))
    offloaded = min(weights, run.offloaded_weights * run.local_workers)
    return memory.with_host_part("weights", Role.WEIGHTS, offloaded)
