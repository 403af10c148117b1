"""Does it fit, and what would?"""

from collections.abc import Callable, Iterator

from kvserve.backends.base import Backend
from kvserve.backends.records import Decision
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.core.memory import Memory, Span
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.units import MIB, format_size, round_up, size_literal
from kvserve.planning.cache_types import changes_for, describe_pair, working_pairs
from kvserve.planning.devices import describe_holders, divides_heads
from kvserve.planning.plan import Plan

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
TIGHT = Rule(
    "memory-tight",
    Severity.WARNING,
    "It may or may not fit",
    "The cache's size is exact, but activations, graphs and the CUDA context are measured ranges, and "
    "the budget lies inside the range. Only a launch can tell.",
    unknown=True,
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

Replan = Callable[[Changes], Plan]
Remedy = tuple[str, Changes]

_USEFUL_CONTEXT = 2048
_HIGHEST_SAFE_FRACTION = 0.95


def review_fit(
    backend: Backend, decision: Decision, longest: int | None, replan: Replan | None
) -> Iterator[Finding]:
    memory, request = decision.memory, decision.request
    if memory.fits is False or memory.is_tight:
        remedies = _remedies(backend, decision, longest, replan) if replan else []
        rule = CACHE_TOO_SMALL if memory.cache_too_small else TIGHT if memory.is_tight else DOES_NOT_FIT
        listed = "; or ".join(words for words, _ in remedies)
        fix = (
            f"It fits with {listed}."
            if remedies
            else "Use a smaller or more quantized model, or more memory."
        )
        field = "kv_cache.size" if memory.cache_too_small else "context"
        yield rule.found(_shortfall(decision), field=field, fix=fix, set=remedies[0][1] if remedies else None)
    elif memory.fits is None and request.model.layers:
        fix = "Give model.shape.weights." if memory.weights is None and not request.model.weights else None
        yield MEMORY_UNKNOWN.found(f"The fit is not checked: {_missing_term(decision)} is unknown.", fix=fix)
    yield from _review_host(decision)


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
    terms = [
        f"{name} {_span(span)}"
        for name, span in (("weights", memory.weights), ("overhead", memory.overhead))
        if span
    ]
    terms += [f"cache {cache} for {load}"] if memory.kv_needed_bytes else []
    total = f"It needs {_span(memory.required)}" if memory.required else "It needs more than there is"
    place = "of RAM" if not gpus else "on each GPU" if len(gpus) > 1 else "on the GPU"
    held = "".join(f" {describe_holders(gpu)}." for gpu in gpus if gpu.holders)
    return f"{total} ({', '.join(terms)}), and has {format_size(memory.budget_bytes or 0)} {place}.{held}"


def _remedies(backend: Backend, decision: Decision, longest: int | None, replan: Replan) -> list[Remedy]:
    """Single changes that are sure to fit; failing those, the first pile of changes that may."""
    tolerated = {error.code for error in replan({}).errors} - {DOES_NOT_FIT.code, CACHE_TOO_SMALL.code}

    def outcome(changes: Changes) -> Memory | None:
        plan = replan(changes)
        return plan.memory if {error.code for error in plan.errors} <= tolerated else None

    def first_sure(steps: list[Remedy]) -> Remedy | None:
        return next((step for step in steps if (memory := outcome(step[1])) and memory.fits), None)

    ladders = _ladders(backend, decision, longest)
    if singles := [remedy for steps in ladders if (remedy := first_sure(steps))]:
        return singles
    if decision.memory.is_tight:
        return []
    piles: list[Remedy] = [("", {})]
    for steps in [*ladders, [("the longest context that fits", {"context": "auto"})]]:
        piles += [
            (f"{words}, {more}".strip(", "), {**pile, **changes})
            for words, pile in piles
            for more, changes in steps[-1:]
        ]
    piles.sort(key=lambda pile: len(pile[1]))
    best = first_sure(piles) or next((pile for pile in piles if outcome(pile[1])), None)
    return [best] if best else []


def _ladders(backend: Backend, decision: Decision, longest: int | None) -> list[list[Remedy]]:
    """For each kind of change, least harmful kind first, its steps from mild to drastic."""
    request, settings, options = decision.request, decision.settings, decision.options
    bits = NOMINAL_BITS[settings.k] + NOMINAL_BITS[settings.v]
    equal = working_pairs(backend, request)
    mixed = [(wide[0], narrow[1]) for wide, narrow in zip(equal[1:], equal[2:], strict=False)]
    pairs = sorted(
        equal + [pair for pair in mixed if backend.keeps_pair(request, *pair)],
        key=lambda pair: -sum(map(NOMINAL_BITS.__getitem__, pair)),
    )
    types = [
        (f"a cache of {describe_pair(pair)}", changes_for(pair))
        for pair in pairs
        if sum(map(NOMINAL_BITS.__getitem__, pair)) < bits
    ]
    # 4-bit keys can ruin answers, which is worse than any of the other changes.
    mild = [step for step in types if NOMINAL_BITS[str(step[1]["kv_cache.precision"])] > 4]
    fewer = [count for count in range(min(settings.concurrency - 1, 8), 0, -1)]
    fewer = [
        count for count in (settings.concurrency * 3 // 4, settings.concurrency // 2) if count > 8
    ] + fewer
    shorter = (
        [longest]
        if longest and min(_USEFUL_CONTEXT, settings.context // 2) <= longest < settings.context
        else []
    )
    return [
        [("a cache of just the needed size", {"kv_cache.size": "needed"})]
        if isinstance(options.kv_cache.size, int)
        else [],
        [("sliding layers at their window", {"kv_cache.full_window": False})]
        if options.kv_cache.full_window
        else [],
        mild,
        [(f"a context of {tokens:,}", {"context": tokens}) for tokens in shorter],
        [(f"concurrency {count}", {"concurrency": count}) for count in fewer],
        _higher_fractions(backend, decision),
        _more_gpus(backend, decision),
        [step for step in types if step not in mild],
        _fewer_gpu_layers(backend, decision),
    ]


def _higher_fractions(backend: Backend, decision: Decision) -> list[Remedy]:
    fraction = decision.options.memory_fraction
    if backend.reads_gguf:
        return [("all free memory", {"memory_fraction": None})] if fraction else []
    higher = [share for share in (0.8, 0.85, 0.9, 0.92, _HIGHEST_SAFE_FRACTION) if share > (fraction or 0)]
    return [(f"a memory fraction of {share}", {"memory_fraction": share}) for share in higher]


def _more_gpus(backend: Backend, decision: Decision) -> list[Remedy]:
    request, split = decision.request, decision.options.parallel
    present = len(request.machine.gpus)
    if backend.reads_gguf or not request.gpus:
        return [("every GPU", {"gpus": None})] if len(request.gpus) < present else []
    sizes = range(split.tensor + 1, present * split.nodes // split.pipeline + 1)
    return [
        (f"{size * split.pipeline} GPUs", {"gpus": None, "parallel.tensor": size})
        for size in sizes
        if divides_heads(request, size)
    ]


def _fewer_gpu_layers(backend: Backend, decision: Decision) -> list[Remedy]:
    layers, now = len(decision.request.model.layers), decision.options.gpu_layers
    if not (backend.reads_gguf and decision.request.gpus):
        return []
    counts = dict.fromkeys(layers * eighths // 8 for eighths in range(7, -1, -1))
    return [
        (f"only {count} of {layers} layers on the GPU, which is slow", {"gpu_layers": count})
        for count in counts
        if now == "all" or count < now
    ]


def _review_host(decision: Decision) -> Iterator[Finding]:
    machine, needed, offload = (
        decision.request.machine,
        decision.memory.host_bytes,
        decision.options.kv_cache.offload,
    )
    if (
        not needed
        or machine.ram_bytes is None
        or machine.free_ram_bytes is None
        or needed <= machine.free_ram_bytes
    ):
        return
    room = max(0, machine.free_ram_bytes - (needed - offload))
    yield HOST_RAM.found(
        f"It needs {format_size(needed)} of host RAM; {format_size(machine.free_ram_bytes)} of "
        f"{format_size(machine.ram_bytes)} is free.",
        field="kv_cache.offload" if offload else "gpu_layers",
        fix="Offload less." if offload else "Use a smaller model, or a machine with more memory.",
        set={"kv_cache.offload": size_literal(round_up(room // 2, MIB))} if offload else None,
        severity=None if needed > machine.ram_bytes else Severity.WARNING,
    )
