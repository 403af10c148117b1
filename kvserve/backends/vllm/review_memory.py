"""Findings on the ways in which vLLM runs out of memory, although its cache fits."""

from collections.abc import Iterator
from dataclasses import replace
from math import floor

from kvserve.backends.contract.records import Decision
from kvserve.backends.vllm import memory, overheads, rules
from kvserve.backends.vllm.memory import Forecast
from kvserve.backends.vllm.resolve import Run
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.units import MIB, format_size

_FRACTION = "memory_fraction"
_SPARE = 256 * MIB


def review_memory(decision: Decision[Run]) -> Iterator[Finding]:
    forecast = memory.forecast(decision.resolved, decision.settings)
    yield from _review_share(decision, forecast) if decision.request.gpus else _review_ram(decision)
    yield from _review_requests(decision, forecast)


def _lowered(room: float, total: int) -> Changes | None:
    share = floor(room / total * 100) / 100
    return {_FRACTION: share} if share > 0 else None


def _review_ram(decision: Decision[Run]) -> Iterator[Finding]:
    machine = decision.request.machine
    if decision.memory.kv_is_fixed or not machine.ram_bytes or machine.free_ram_bytes is None:
        return
    share = decision.resolved.fraction
    if machine.ram_bytes * share > machine.free_ram_bytes:
        yield rules.FRACTION_ABOVE_FREE.found(
            f"vLLM takes {share} of the {format_size(machine.ram_bytes)} of RAM, and "
            f"{format_size(machine.free_ram_bytes)} is free.",
            field=_FRACTION,
            fix="Give the cache a size.",
            set={"kv_cache.size": "needed"} if decision.memory.kv_needed_bytes else {"kv_cache.size": "1GiB"},
        )


def _review_share(decision: Decision[Run], forecast: Forecast) -> Iterator[Finding]:
    request, taken, planned = decision.request, forecast.overheads, decision.memory
    known = [
        (gpu.free_bytes, gpu.total_bytes, gpu.name)
        for gpu in request.gpus
        if gpu.total_bytes and gpu.free_bytes is not None
    ]
    if not known or not taken or decision.resolved.is_extensible:
        return
    free, total, name = min(known, key=lambda gpu: gpu[0] / gpu[1])
    share = decision.resolved.fraction
    slack, is_sized = free - total * share, planned.kv_is_fixed and not forecast.is_overrun
    beyond = taken.total.likely - taken.profiled.likely
    reserve = taken.context.high if is_sized else max(min(beyond, free // 4), taken.context.high)
    lowered = _lowered(min(free - reserve - _SPARE, total * (share - 0.005)), total)
    if slack < taken.context.low:
        yield rules.FRACTION_ABOVE_FREE.found(
            f"A fraction of {share} of {name} is {format_size(total * share)}, and after the CUDA context "
            f"{format_size(max(0, free - taken.context.likely))} is free.",
            field=_FRACTION,
            fix="Lower the fraction, or free the GPU." if lowered else "Free the GPU.",
            set=lowered,
        )
    elif is_sized:
        used = planned.required.low - taken.context.low if planned.required else 0
        if request.options.memory_fraction and used > total * share:
            yield rules.SIZE_ABOVE_FRACTION.found(
                f"With this cache size the server takes at least {format_size(used)}, and "
                f"a fraction of {share} is {format_size(total * share)}.",
                field=_FRACTION,
                fix="Raise the fraction, or lower the size.",
            )
    elif forecast.is_overrun:
        fewer = forecast.batch.requests * (slack - taken.context.high - _SPARE) / taken.workspace.high
        changes = {"max_requests": int(fewer)} if fewer >= decision.settings.concurrency else lowered
        yield rules.OVERRUN.found(
            f"TRITON_MLA reserves {format_size(taken.workspace.likely)} beyond the fraction for "
            f"{forecast.batch.requests} requests, and {format_size(slack)} is left there.",
            field="max_requests",
            fix="Cap the requests, or lower the fraction.",
            set=changes,
            severity=Severity.ERROR if planned.fits is False else None,
        )
    elif beyond > slack and planned.fits is not False:
        yield rules.OVERRUN.found(
            f"vLLM takes about {format_size(beyond)} beyond its fraction, "
            f"and {format_size(slack)} is left there.",
            field=_FRACTION,
            fix="Lower the fraction, or cap max_requests.",
            set=lowered,
        )


def _review_requests(decision: Decision[Run], forecast: Forecast) -> Iterator[Finding]:
    run, planned, batch = decision.resolved, decision.memory, forecast.batch
    requests, default = batch.requests, run.batch(decision.settings.context).requests
    if requests < default:
        yield rules.STATE_BLOCKS.found(
            f"At most {requests} requests run at once. With its own {default}, vLLM may not start: "
            "there is too little room for their blocks of state.",
            field="max_requests",
            severity=Severity.INFO,
        )
    if requests < default or not forecast.layout or (planned.fits is False and not planned.cache_too_small):
        return
    size, room = forecast.layout.block_bytes, forecast.trial_room
    lacks_blocks = memory.lacks_state_blocks(run, forecast)
    sure = min(requests, forecast.fewest_blocks or 1) if lacks_blocks else requests
    sure = min(sure, room.low) if room and memory.lacks_trial_room(run, forecast, batch) else sure
    while sure > 1 and memory.lacks_trial_room(run, forecast, replace(batch, requests=sure)):
        sure -= 1
    sure, trial = max(sure, decision.settings.concurrency), overheads.trial_blocks(run, batch)
    if sure >= requests:
        return
    if room and (trial > room.high or not lacks_blocks):
        is_sure = trial > room.high
        message = (
            f"To measure its CUDA graphs for {requests} requests, vLLM allocates {format_size(trial * size)} "
            f"whatever the fraction, and about {format_size(room.likely * size)} is free."
        )
    else:
        blocks = max(planned.kv_bytes or 0, planned.kv_needed_bytes or 0) // size
        is_sure = blocks < requests
        message = f"The cache has about {blocks} blocks, and each of {requests} requests needs one."
    found = rules.STATE_BLOCKS.found(
        message, field="max_requests", fix="Lower max_requests.", set={"max_requests": sure}
    )
    yield found if is_sure else found.doubted()
