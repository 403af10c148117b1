"""Findings on vLLM's own ways to run out of memory, beyond the fit of weights and cache."""

from collections.abc import Iterator
from math import floor

from kvserve.backends.contract.records import Decision
from kvserve.backends.vllm import choices, memory, rules
from kvserve.backends.vllm.memory import Forecast
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.units import MIB, format_size

_FIELD = "memory_fraction"
_SPARE = 256 * MIB


def review_memory(decision: Decision) -> Iterator[Finding]:
    forecast = memory.forecast(decision.request, decision.settings)
    yield from _review_share(decision, forecast) if decision.request.gpus else _review_ram(decision)
    yield from _review_requests(decision, forecast)


def _lowered(room: float, total: int) -> Changes | None:
    share = floor(room / total * 100) / 100
    return {_FIELD: share} if share > 0 else None


def _review_ram(decision: Decision) -> Iterator[Finding]:
    request, machine = decision.request, decision.request.machine
    if decision.memory.kv_is_fixed or not machine.ram_bytes or machine.free_ram_bytes is None:
        return
    share = memory.fraction(request)
    if machine.ram_bytes * share > machine.free_ram_bytes:
        yield rules.FRACTION_ABOVE_FREE.found(
            f"vLLM takes {share} of the {format_size(machine.ram_bytes)} of RAM, and "
            f"{format_size(machine.free_ram_bytes)} is free.",
            field=_FIELD,
            fix="Give the cache a size.",
            set={"kv_cache.size": "needed"} if decision.memory.kv_needed_bytes else {"kv_cache.size": "1GiB"},
        )


def _review_share(decision: Decision, forecast: Forecast) -> Iterator[Finding]:
    request, taken, planned = decision.request, forecast.overheads, decision.memory
    known = [
        (gpu.free_bytes, gpu.total_bytes, gpu.name)
        for gpu in request.gpus
        if gpu.total_bytes and gpu.free_bytes is not None
    ]
    if not known or not taken or memory.is_extensible(request):
        return
    free, total, name = min(known, key=lambda gpu: gpu[0] / gpu[1])
    share = memory.fraction(request)
    slack, is_sized = free - total * share, planned.kv_is_fixed and not forecast.is_overrun
    beyond = taken.total.likely - taken.profiled.likely
    reserve = taken.context.high if is_sized else max(min(beyond, free // 4), taken.context.high)
    lowered = _lowered(min(free - reserve - _SPARE, total * (share - 0.005)), total)
    if slack < taken.context.low:
        yield rules.FRACTION_ABOVE_FREE.found(
            f"A fraction of {share} of {name} is {format_size(total * share)}, and after the CUDA context "
            f"{format_size(max(0, free - taken.context.likely))} is free.",
            field=_FIELD,
            fix="Lower the fraction, or free the GPU." if lowered else "Free the GPU.",
            set=lowered,
        )
    elif is_sized:
        used = planned.required.low - taken.context.low if planned.required else 0
        if request.options.memory_fraction and used > total * share:
            yield rules.SIZE_ABOVE_FRACTION.found(
                f"With this cache size the server takes at least {format_size(used)}, and "
                f"a fraction of {share} is {format_size(total * share)}.",
                field=_FIELD,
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
            field=_FIELD,
            fix="Lower the fraction, or cap max_requests.",
            set=lowered,
        )


def _review_requests(decision: Decision, forecast: Forecast) -> Iterator[Finding]:
    request, planned, requests = decision.request, decision.memory, forecast.batch.requests
    default = choices.batch_limits(request, decision.settings.context).requests
    if requests < default:
        yield rules.STATE_BLOCKS.found(
            f"At most {requests} requests run at once: the cache has no state blocks for vLLM's {default}.",
            field="max_requests",
            severity=Severity.INFO,
        )
    elif memory.lacks_state_blocks(request, forecast) and forecast.layout:
        if planned.fits is False and not planned.cache_too_small:
            return
        blocks = max(planned.kv_bytes or 0, planned.kv_needed_bytes or 0) // forecast.layout.block_bytes
        sure = max(forecast.fewest_blocks or 1, decision.settings.concurrency)
        if sure < requests:
            yield rules.STATE_BLOCKS.found(
                f"The cache has about {blocks} blocks, and each of {requests} requests needs one.",
                field="max_requests",
                fix="Lower max_requests.",
                set={"max_requests": sure},
                severity=None if blocks < requests else Severity.WARNING,
            )
