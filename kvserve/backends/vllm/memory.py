"""How much cache vLLM allocates, after v1/worker/gpu_worker.py, cpu_worker.py and extensible_kv_cache.py."""

from dataclasses import replace
from math import ceil

from kvserve.backends.vllm import history, overheads, resolve, rocm
from kvserve.backends.vllm.layout import Layout, layout_of
from kvserve.backends.vllm.overheads import Overheads
from kvserve.backends.vllm.placement import Loaded
from kvserve.backends.vllm.resolve import Run
from kvserve.backends.vllm.scheduler import Batch
from kvserve.backends.vllm.weights import loaded_of
from kvserve.core.memory import Memory, Place, Role, Span
from kvserve.core.records import record
from kvserve.core.settings import Settings
from kvserve.core.units import GIB, round_up

_USUAL_OVERHEAD = 2 * GIB
"""Only to tell which stage is the tightest."""


@record
class Forecast:
    memory: Memory
    batch: Batch
    layout: Layout | None
    overheads: Overheads | None = None
    fewest_blocks: int | None = None
    """The size of the pool if every span turns out at its high end, and the requests still fit."""
    trial_room: Span | None = None
    """The blocks that the whole GPU has room for while vLLM measures its graphs."""
    is_overrun: bool = False
    """The cache fills the share, and a workspace that vLLM did not count may not fit beside it."""


def completed(run: Run) -> Run:
    """With the weights, and the fewest tokens that a batch must hold at once."""
    request = run.request
    aligns_state = run.is_recurrent and run.caches_prefixes and not run.keeps_every_state
    layout = layout_of(run) if aligns_state and request.release in history.STATE_BLOCK_WITHIN_BATCH else None
    item = run.media.whole_item if request.gpus else 0
    return replace(run, loaded=loaded_of(run), least_chunk=max(item, layout.block_size if layout else 0))


def _tightest_stage(run: Run) -> tuple[Loaded, Layout | None]:
    """Every stage gets as many blocks as the one with room for the fewest. A tie goes to the later."""
    layout, heaviest = layout_of(run), max(reversed(run.loaded), key=lambda each: each.likely)
    totals = [gpu.total_bytes for gpu in run.request.gpus if gpu.total_bytes]
    if any(None in each for each in run.loaded):
        return run.loaded[-1], layout
    is_given = run.request.options.kv_cache.size or run.blocks_override
    if is_given or not layout or not totals or len(run.loaded) < 2:
        return heaviest, layout
    room = min(totals) * run.fraction - _USUAL_OVERHEAD
    pairs = [pair for pair in zip(run.loaded, layout.stage_bytes, strict=True) if pair[1]]
    loaded, size = min(reversed(pairs), key=lambda pair: (room - pair[0].likely) / pair[1])
    is_roomy = heaviest.likely < room - _USUAL_OVERHEAD
    return (loaded, replace(layout, stage_bytes=(size,))) if is_roomy else (heaviest, layout)


def forecast(run: Run, settings: Settings) -> Forecast:
    loaded, layout = _tightest_stage(run)
    result = _forecast(run, settings, loaded, layout, run.batch(settings.context))
    # Fewer requests also free memory, so the pool is worked out anew.
    while not run.request.options.max_requests and (
        lacks_state_blocks(run, result, _margin(result)) or lacks_trial_room(run, result, result.batch)
    ):
        memory, most = result.memory, result.batch.requests - 1
        if memory.kv_is_fixed or (memory.weights and memory.weights.high > (memory.budget_bytes or 0)):
            most = result.fewest_blocks or most  # here no memory that is freed can grow the pool
        requests = max(settings.concurrency, 1 << most.bit_length() >> 1)
        if requests >= result.batch.requests:
            break
        result = _forecast(run, settings, loaded, layout, replace(result.batch, requests=requests))
    return result


def _margin(result: Forecast) -> float:
    """A measured pool may be smaller. Where a request holds three blocks, half the cap loses nothing."""
    held = sum(group.count for group in result.layout.groups) if result.layout else 0
    return 1.5 if held >= 3 and not result.memory.kv_is_fixed else 1


def lacks_state_blocks(run: Run, result: Forecast, margin: float = 1) -> bool:
    """CUDA graphs of a recurrent model need a block for each request that may run."""
    applies = run.is_recurrent and run.request.gpus and run.request.release in history.STATE_BLOCK_PER_REQUEST
    is_short = 0 < (result.fewest_blocks or 0) < result.batch.requests * margin
    return bool(applies) and is_short and not run.is_eager


def lacks_trial_room(run: Run, result: Forecast, batch: Batch) -> bool:
    return bool(result.trial_room and overheads.trial_blocks(run, batch) > result.trial_room.low)


def _in_flight(run: Run, batch: Batch) -> int:
    """Tokens that are scheduled and not yet done. Local layers hold them on top of their window."""
    if run.request.release not in history.WINDOWS_HOLD_EVERY_BATCH:
        return batch.tokens
    stages = run.request.options.parallel.pipeline
    runs_ahead = run.is_async and (stages == 1 or overheads.uses_second_runner(run.request))
    return batch.tokens * (stages + runs_ahead)


def _fixed_size(run: Run, layout: Layout | None, needed: int | None) -> int | None:
    size, blocks = run.request.options.kv_cache.size, run.blocks_override
    if blocks and blocks > 0 and layout:
        return blocks * layout.block_bytes
    size = needed if size == "needed" else size
    if resolve.sizes_cpu_cache_by_variable(run.request):
        return round_up(size, GIB) if size else (run.request.machine.ram_bytes or 0) // 2 or None
    return size


def _forecast(run: Run, settings: Settings, loaded: Loaded, layout: Layout | None, batch: Batch) -> Forecast:
    request = run.request
    options, in_flight = request.options, _in_flight(run, batch)
    needed = None
    if layout:
        # One block is never handed out. Releases before 0.29 start without it, if the size leaves it out.
        reserved = request.release in history.NULL_BLOCK_COUNTED or options.kv_cache.size == "needed"
        blocks = layout.request_blocks(settings.context, in_flight) * settings.concurrency + reserved
        checked = layout.request_blocks(settings.context, in_flight) * layout.checked_bytes
        needed = max(blocks * layout.block_bytes, round_up(checked, layout.block_bytes))
    size = _fixed_size(run, layout, needed)
    memory = Memory(
        place=Place.GPU if request.gpus else Place.HOST,
        kv_needed_bytes=needed,
        kv_is_fixed=size is not None,
        bytes_per_token=layout.bytes_per_token if layout else None,
    )
    memory = memory.with_weights(loaded.model).with_cache(size)
    for name, part in (("draft", loaded.draft), ("adapters", loaded.adapters)):
        memory = memory if part == overheads.NOTHING else memory.with_part(name, Role.WEIGHTS, part)
    memory = memory.with_host_part("prefixes", Role.CACHE, run.offload_bytes)
    memory = memory.with_host_part("weights", Role.WEIGHTS, loaded.offloaded * len(request.gpus))
    if request.gpus:
        result = _on_gpu(run, settings, Forecast(memory, batch, layout))
    else:
        result = Forecast(_on_cpu(run, settings, memory, batch), batch, layout)
    memory = result.memory
    if layout is None or memory.kv_bytes is None:
        return result
    blocks = memory.kv_bytes // layout.block_bytes
    tokens = layout.reported_tokens(blocks, settings.context, in_flight, request.release)
    doubt = 0
    if size is None and memory.weights and memory.overhead:
        others = memory.weights + memory.overhead
        doubt = others.high - others.likely
    return replace(
        result,
        memory=replace(memory.with_cache(blocks * layout.block_bytes), capacity_tokens=tokens),
        fewest_blocks=max(needed or 0, memory.kv_bytes - doubt) // layout.block_bytes,
    )


def _filled(memory: Memory, overhead: Span, budget: int | None) -> Memory:
    memory = replace(memory.with_overhead(overhead), budget_bytes=budget)
    if memory.kv_is_fixed or budget is None or memory.weights is None:
        return memory
    return memory.with_cache(max(0, budget - memory.weights.likely - overhead.likely))


def _on_cpu(run: Run, settings: Settings, memory: Memory, batch: Batch) -> Memory:
    total, budget = run.request.machine.ram_bytes, run.request.machine.free_ram_bytes
    if total and budget and not memory.kv_is_fixed:
        budget = min(budget, ceil(total * run.fraction))
    return _filled(memory, overheads.on_cpu(run, batch, settings.context), budget)


def _on_gpu(run: Run, settings: Settings, start: Forecast) -> Forecast:
    taken = overheads.on_gpu(run, start.batch, settings.context)
    memory, result = start.memory, replace(start, overheads=taken)
    totals = [gpu.total_bytes for gpu in run.request.gpus if gpu.total_bytes]
    if len(totals) < len(run.request.gpus):
        return replace(result, memory=_filled(memory, taken.profiled, None))
    free = min(
        total if gpu.free_bytes is None else gpu.free_bytes
        for gpu, total in zip(run.request.gpus, totals, strict=True)
    )
    share = min(free, ceil(min(totals) * run.fraction))
    if memory.weights and start.layout:
        # Where the requests fit at all, there is room for their blocks.
        held, least = memory.weights + taken.context + taken.resident, memory.kv_needed_bytes or 0
        sizes = (max(least, free - each) for each in (held.high, held.likely, held.low))
        result = replace(result, trial_room=Span(*(size // start.layout.block_bytes for size in sizes)))
    if memory.kv_is_fixed:
        return replace(result, memory=_filled(memory, taken.total, free))
    if run.is_extensible:
        margin = overheads.largest(
            Span.exactly((3 if rocm.is_used(run.request) else 1) * GIB), taken.transient * 0.75
        )
        within_share = overheads.largest(taken.profiled, taken.resident + taken.transient)
        limits = ((taken.total + margin, free), (within_share, share))
        return replace(
            result, memory=_filled(memory, *min(limits, key=lambda pair: pair[1] - pair[0].likely))
        )
    memory = _filled(memory, taken.profiled, share)
    beside = taken.context + taken.workspace
    is_overrun = taken.workspace.high and not taken.workspace_is_profiled and beside.high > free - share
    if is_overrun and memory.fits and memory.weights:
        # However the other terms turn out, the cache takes the rest of the share.
        for part in memory.parts:
            if part.role is Role.WEIGHTS and part.size:
                memory = memory.with_part(part.name, part.role, part.size.likely, part.place)
        overhead = beside + taken.profiled.likely
        memory = replace(memory.with_overhead(overhead), budget_bytes=free, kv_is_fixed=True)
        return replace(result, memory=memory, is_overrun=True)
    return replace(result, memory=memory)
