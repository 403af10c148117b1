"""Does it fit, and what would?"""

from collections.abc import Iterator
from itertools import groupby

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.core.memory import Outcome, Part, Place, Role, Span
from kvserve.core.starts import Shortage
from kvserve.core.units import MIB, format_size, round_up, size_literal
from kvserve.planning.devices import describe_holders
from kvserve.planning.measurements import history_of, safe_context
from kvserve.planning.plan import Plan
from kvserve.planning.remedies import FRACTIONS, Remedy, Replan, find_remedies
from kvserve.planning.smaller_weights import describe_smaller_weights
from kvserve.planning.spreading import usable_context

DOES_NOT_FIT = Rule(
    "does-not-fit",
    Severity.ERROR,
    "Weights, overhead and cache exceed the memory",
    "Even the low end of the estimate is above the budget. vLLM and llama.cpp would fail after loading. "
    "SGLang would start with a pool below the context, and then refuse long requests. The fix lists "
    "what would fit, the least harmful first; each entry was planned in full.",
    "Runs of vLLM 0.26, SGLang 0.5.16 and llama-server 1.0 on an H100",
)
CACHE_TOO_SMALL = Rule(
    "cache-size-too-small",
    Severity.ERROR,
    "kv_cache.size cannot hold the requests",
    "The cache must hold `concurrency` requests of `context` tokens. `size: needed` is just that much.",
)
RAN_OUT = Rule(
    "ran-out-of-memory",
    Severity.ERROR,
    "An earlier start ran out of memory",
    "It had the same settings, a context no longer than this one, and at least as much memory free. "
    "`up --force` tries again, and a good start erases the record.",
)
TIGHT = Rule(
    "memory-tight",
    Severity.WARNING,
    "It may or may not fit",
    "The cache's size is exact, but activations, graphs and the CUDA context are measured ranges, and "
    "the budget lies inside the range. Only a launch can tell.",
    unknown=True,
)
CRAMPED = Rule(
    "context-short",
    Severity.WARNING,
    "Only a very short context fits",
    "`auto` and `max` shrink the context until it fits. Below 4,096 tokens the server starts, but refuses "
    "most real requests. A number in `context` is taken as meant.",
)
MEMORY_UNKNOWN = Rule(
    "memory-unknown",
    Severity.WARNING,
    "The fit cannot be checked",
    "A term of the estimate is missing: the size of the weights, the overhead, or the memory itself.",
    unknown=True,
)
HOST_RAM = Rule(
    "host-ram-short",
    Severity.ERROR,
    "The host has too little RAM",
    "Offloaded prefixes and layers that stay on the CPU live in host RAM, within the cgroup's limit. "
    "More than the total is an error, and more than is free now is a warning.",
)

_FIT_CODES = {DOES_NOT_FIT.code, CACHE_TOO_SMALL.code, RAN_OUT.code}
_SHARE_STEP = 0.05
_SMALLER_MODEL = "Use a smaller model, or more memory."


def review_fit(
    backend: Backend, decision: Decision, longest: int | None, replan: Replan | None
) -> Iterator[Finding]:
    memory, request = decision.memory, decision.request
    if memory.outcome is Outcome.RAN_OUT:
        yield _ran_out(backend, decision, longest, replan)
    elif memory.fits is False or memory.is_tight:
        remedies = find_remedies(backend, decision, longest, replan, _FIT_CODES) if replan else []
        rule = CACHE_TOO_SMALL if memory.cache_too_small else TIGHT if memory.is_tight else DOES_NOT_FIT
        advice = _advice(remedies) or ("Try it, or use more memory." if memory.is_tight else "")
        if replan and rule is DOES_NOT_FIT and all("gpu_layers" in remedy.changes for remedy in remedies):
            advice = f"{advice} {describe_smaller_weights(backend, decision, replan)}".strip()
        yield rule.found(
            _shortfall(decision),
            field="kv_cache.size" if memory.cache_too_small else "context",
            fix=advice or _SMALLER_MODEL,
            set=remedies[0].changes if remedies else None,
        )
    elif memory.fits is None and request.is_sized and not memory.is_partly_unsized:
        fix = "Give model.shape.weights." if memory.weights is None and not request.model.weights else None
        yield MEMORY_UNKNOWN.found(f"The fit is not checked: {_missing_term(decision)} is unknown.", fix=fix)
    if replan and memory.fits is not False:
        yield from _review_length(backend, decision, replan)
    yield from _review_host(decision)


def _ran_out(backend: Backend, decision: Decision, longest: int | None, replan: Replan | None) -> Finding:
    shortage, remedies = history_of(decision.request).shortage, []
    assert shortage
    if replan:
        shorter = safe_context(shortage)
        last_resort = [Remedy(f"a context of {shorter:,}", {"context": shorter}, False)] if shorter else []
        remedies = (
            [each for each in _smaller_share(decision, shortage) if replan(each.changes).ok]
            or find_remedies(backend, decision, longest, replan, _FIT_CODES)
            or [each for each in last_resort if replan(each.changes).ok]
        )
    return RAN_OUT.found(
        f"A start with {shortage.context:,} tokens ran out of memory here. It said: {shortage.words}",
        field="context",
        fix=f"{_advice(remedies) or _SMALLER_MODEL} `up --force` tries it again.",
        set=remedies[0].changes if remedies else None,
    )


def _smaller_share(decision: Decision, shortage: Shortage) -> Iterator[Remedy]:
    """A cache that fills its share does so at any type and context, so nothing else makes room beside it."""
    options, gpus = decision.options, decision.request.gpus
    if shortage.is_beside_cache and options.kv_cache.size is None and gpus and gpus[0].total_bytes:
        now = options.memory_fraction or (decision.memory.budget_bytes or 0) / gpus[0].total_bytes
        if (share := round(min(now, FRACTIONS[-2]) - _SHARE_STEP, 2)) > 0:
            yield Remedy(f"a memory fraction of {share}", {"memory_fraction": share}, False)


def _review_length(backend: Backend, decision: Decision, replan: Replan) -> Iterator[Finding]:
    context, usable = decision.settings.context, usable_context(decision.request)
    if decision.options.context not in ("auto", "max") or context >= usable:
        return

    def longer(changes: Changes) -> Plan:
        return replan({"context": usable, **changes})

    found = find_remedies(backend, longer({}).decision, None, longer, _FIT_CODES)
    remedies = [remedy for remedy in found if "context" not in remedy.changes]
    yield CRAMPED.found(
        f"Only {context:,} tokens fit, and most requests need {usable:,} or more.",
        field="context",
        fix=_advice(remedies, f"A context of {usable:,}") or _SMALLER_MODEL,
        set=remedies[0].changes if remedies else None,
    )


def _advice(remedies: list[Remedy], subject: str = "It") -> str:
    return " ".join(
        f"{subject} {'fits' if is_sure else 'may fit'} with {'; or '.join(each.words for each in group)}."
        for is_sure, group in groupby(remedies, lambda remedy: remedy.is_sure)
    )


def _missing_term(decision: Decision) -> str:
    if decision.request.model.weights is None:
        return "the size of the weights"
    if decision.memory.budget_bytes is None:
        return "the memory of that machine"
    return "the size of this cache" if decision.memory.kv_needed_bytes is None else "the engine's overhead"


def _span(span: Span) -> str:
    low, high = format_size(span.low), format_size(span.high)
    return low if low == high else f"{low} to {high}"


def _shortfall(decision: Decision) -> str:
    memory, settings, gpus = decision.memory, decision.settings, decision.request.gpus
    load = f"{settings.concurrency} x {settings.context:,} tokens"
    cache = format_size((memory.kv_bytes if memory.kv_is_fixed else memory.kv_needed_bytes) or 0)
    if memory.cache_too_small:
        return f"{load} need {format_size(memory.kv_needed_bytes or 0)} of cache, and its size is {cache}."
    if memory.outcome is Outcome.DOUBTFUL and memory.is_tight:
        return f"A start with a longer context ran out of memory here, and {load} may do so too."
    terms = [
        f"{name} {_span(span)}"
        for name, span in (("weights", memory.weights), ("overhead", memory.overhead))
        if span
    ]
    terms += [f"cache {cache} for {load}"] if memory.kv_needed_bytes else []
    total = f"It needs {_span(memory.required)}" if memory.required else "It needs more than there is"
    place = "of RAM" if not gpus else "on each GPU" if len(gpus) > 1 else "on the GPU"
    held = "".join(f" {describe_holders(gpu)}." for gpu in gpus if gpu.holders)
    budget = memory.budget_bytes or 0
    is_unlikely = memory.is_tight and memory.required and memory.required.likely > budget
    odds = " The likeliest figures do not fit." if is_unlikely else ""
    return f"{total} ({', '.join(terms)}), and has {format_size(budget)} {place}.{odds}{held}"


def _is_mapped(part: Part) -> bool:
    return part.place is Place.HOST and part.role is Role.WEIGHTS


def _review_host(decision: Decision) -> Iterator[Finding]:
    machine, memory, offload = (
        decision.request.machine,
        decision.memory,
        decision.options.kv_cache.given_offload,
    )
    # On the CPU the fit covers the rest.
    needed = (
        memory.host_bytes
        if memory.place is Place.GPU
        else sum(part.size.high for part in memory.parts if part.size and part.name == "prefixes")
    )
    if (
        not needed
        or machine.ram_bytes is None
        or machine.free_ram_bytes is None
        or needed <= machine.free_ram_bytes
    ):
        return
    # Mapped experts that RAM cannot hold are read from disk, which is only slow.
    mapped = sum(part.size.likely - part.size.low for part in memory.parts if part.size and _is_mapped(part))
    room = max(0, machine.free_ram_bytes - (needed - offload))
    yield HOST_RAM.found(
        f"It needs {format_size(needed)} of host RAM; {format_size(machine.free_ram_bytes)} of "
        f"{format_size(machine.ram_bytes)} is free.",
        field="kv_cache.offload" if offload else "gpu_layers",
        fix="Offload less." if offload else "Use a smaller model, or a machine with more memory.",
        set={"kv_cache.offload": size_literal(round_up(room // 2, MIB))} if offload else None,
        severity=None
        if needed - mapped * (memory.place is Place.GPU) > machine.ram_bytes
        else Severity.WARNING,
    )
