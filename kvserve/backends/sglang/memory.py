"""SGLang's memory. Its pool is `fraction x free memory - weights`; all else comes on top, unmeasured."""

from dataclasses import replace
from math import floor

from kvserve.backends.contract.records import Request
from kvserve.backends.sglang import history, overheads
from kvserve.backends.sglang.asked_layout import asked_layout
from kvserve.backends.sglang.kernels import is_on_amd
from kvserve.backends.sglang.layout import Layout, Pool, layout_of, with_spare
from kvserve.backends.sglang.resolve import Run
from kvserve.backends.sglang.weights import Loaded, loaded_of
from kvserve.core.memory import Memory, Place, Role, Span
from kvserve.core.records import record
from kvserve.core.units import round_up
from kvserve.hardware.vendors import vendor_of

_AITER_FACTOR = 0.85


@record
class Sizing:
    memory: Memory
    fraction: float | None
    """SGLang's own: passed, converted or automatic."""
    cap: Pool | None
    """What `kv_cache.size` or a passed flag limits the pools to."""
    lacks_headroom: bool = False


def size_up(run: Run, context: int) -> Sizing:
    layout = asked_layout(run, run.said, context) if run.said else layout_of(run, context)
    loaded = loaded_of(run)
    sizing = _size_up(run, context, layout, loaded)
    return replace(sizing, memory=_itemised(sizing.memory, run, layout, loaded))


def _size_up(run: Run, context: int, layout: Layout | None, loaded: Loaded) -> Sizing:
    request, fraction, weights = run.request, run.static_fraction, loaded.total
    cap = _cap(run, context, layout)
    total, free = totals(request)
    start = Memory(place=Place.GPU if request.gpus else Place.HOST).with_weights(weights).with_cache(None)
    if not total or free is None:
        memory = _with_cache(start.with_overhead(None), run, layout, cap, None)
        return Sizing(memory, fraction or request.options.memory_fraction, cap)

    before = overheads.before_loading(request)
    usable = max(1, free - before.likely)
    reserved = overheads.ENCODER_CACHES * run.media.is_served
    is_late = loaded.draft and request.release not in history.LOADS_DRAFT_BEFORE_POOL
    late = loaded.draft.likely if is_late and loaded.draft else 0
    taken = weights.likely - late + reserved.likely if weights else 0
    share = request.options.memory_fraction
    if not fraction and not share:
        fraction = overheads.automatic_fraction(run, context, cap.tokens if cap else None)
    budget = min(free, (share or 1) * total)
    room = fraction * usable if fraction else budget - before.likely - late
    pool = cap or (layout.fill(room - taken) if layout else None)
    runtime = overheads.runtime(run, context, _running(run, context, layout, pool)) + loaded.staged
    beyond = pool.tokens * layout.draft_beyond if pool and layout else 0
    if fraction is None:
        spare = max(0, room - taken - runtime.likely)
        beyond *= 1 if cap else spare / max(1, room - taken + beyond)
        fraction = max(0.01, floor((room - runtime.likely - beyond) / usable * 10**4) / 10**4)
    runtime += round(beyond)
    effective = max(0.0, fraction) * amd_factor(run, context)
    static = effective * usable
    budget = min(budget, budget if share else static + before.likely + runtime.likely + late)

    # The runtime term was settled with the fraction, so only what precedes the pool can still move it.
    drift = (before + -before.likely) * min(1.0, effective)
    overhead = drift + reserved + round(max(0, budget - static - late))
    room_left = max(0, static - taken) if weights else None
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


def _itemised(memory: Memory, run: Run, layout: Layout | None, loaded: Loaded) -> Memory:
    """What the features take gets parts of its own. The sums stay as they are."""
    tokens = (memory.capacity_tokens or 0) / run.ranks.context
    in_pool, beyond = (
        (round(tokens * layout.draft), round(tokens * layout.draft_beyond)) if layout else (0, 0)
    )
    items = (
        ("weights", "draft", loaded.draft and loaded.draft.likely),
        ("weights", "adapters", loaded.adapters and loaded.adapters.likely),
        ("weights", "tower", loaded.tower),
        ("cache", "draft cache", in_pool),
        ("overhead", "draft cache outside the fraction", beyond),
        ("overhead", "media", overheads.ENCODER_CACHES.likely * run.media.is_served),
    )
    for whole, name, size in items:
        part = next(each for each in memory.parts if each.name == whole and each.place is memory.place)
        if size and part.size and size <= part.size.low:
            memory = memory.with_part(whole, part.role, part.size + -size).with_part(name, part.role, size)
    return memory.with_host_part("weights", Role.WEIGHTS, loaded.offloaded * run.local_workers)


def _with_cache(
    memory: Memory, run: Run, layout: Layout | None, cap: Pool | None, room: float | None
) -> Memory:
    size = run.request.options.kv_cache.size
    if layout is None:
        return replace(
            _with_host_tier(memory, run), capacity_tokens=cap.tokens * run.ranks.context if cap else None
        )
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
        _with_host_tier(memory.with_cache(allocated), run),
        kv_needed_bytes=needed,
        kv_is_fixed=is_fixed,
        capacity_tokens=pool.tokens * run.ranks.context if pool else None,
        bytes_per_token=layout.cell / run.ranks.context,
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


def totals(request: Request) -> tuple[int | None, int | None]:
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


def amd_factor(run: Run, context: int) -> float:
    is_aiter = run.kernels.main == "aiter" or (is_on_amd(run.request) and run.kernels.main is None)
    return _AITER_FACTOR if is_aiter and context > 8192 and not honours_fraction(run.request) else 1.0


def _running(run: Run, context: int, layout: Layout | None, pool: Pool | None) -> int:
    cap = run.most_requests
    if pool is None:
        return cap or 2048
    usual = max(2048, min(4096, pool.tokens * 512 // context))
    running = min(run.per_replica(cap) if cap else usual, pool.tokens // 2)
    if layout and layout.state and pool.slots:
        return min(running, pool.slots // run.slots_per_request)
    return running


def _with_host_tier(memory: Memory, run: Run) -> Memory:
    tier = run.offload_gb * 10**9 or (run.offload_ratio or 0) * (memory.kv_bytes or 0)
    return memory.with_host_part("prefixes", Role.CACHE, round(tier * run.local_workers))
