"""What earlier starts on this machine measured. It corrects the formulas, at other contexts too."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Request
from kvserve.core.evidence import Kind
from kvserve.core.findings import Finding
from kvserve.core.memory import Basis, Memory, Outcome, Place, Role, Span
from kvserve.core.plain import from_plain
from kvserve.core.starts import GPU_NOISE_BYTES, History, Room, Shortage, Start
from kvserve.planning.answers import SETTLED_BY_THE_ENGINE
from kvserve.planning.context import STEP, Decide
from kvserve.planning.facts import Facts
from kvserve.profile.schema import Options

_ROUNDING_SHARE = 0.01


class _Earlier(NamedTuple):
    start: Start
    planned: Decision
    """What the formulas give for it."""


def _settings_key(facts: Facts, options: Options) -> str:
    """`auto` and the number that it comes to are the same server."""
    return f"{facts.digest(replace(options, gpu_layers=0, cpu_experts=0))} {facts.conditions}"


def key_of(facts: Facts, request: Request) -> str:
    return f"{_settings_key(facts, request.options)} {_placement_key(request)}"


def _placement_key(request: Request) -> str:
    return "{} {}".format(*request.placed)


def recall_histories(facts: Facts, options: Options) -> dict[str, History]:
    """By placement. A damaged record is a miss."""
    found: dict[str, History] = {}
    if facts.conditions and facts.evidence.records:
        for placement, stored in facts.evidence.under(Kind.STARTS, _settings_key(facts, options)).items():
            with suppress(ValueError):
                found[placement] = from_plain(History, stored)
    return found


def history_of(request: Request) -> History:
    return request.histories.get(_placement_key(request)) or History()


def room_of(request: Request) -> Room:
    return Room(tuple(gpu.free_bytes or 0 for gpu in request.gpus), request.machine.free_ram_bytes or 0)


def for_choosing(request: Request) -> Request:
    """A saved cache is lost with another context or placement, so there `auto` and `max` must not grow."""
    if not request.options.kv_cache.persist:
        return request
    histories = {key: replace(each, starts=()) for key, each in request.histories.items()}
    return replace(request, histories=histories)


def informed(backend: Backend, request: Request, predict: Callable[[Request], Decide]) -> Decide:
    decide, history, room = predict(request), history_of(request), room_of(request)
    if not (history.starts or history.shortage):
        return decide
    earlier = [
        _Earlier(each, predict(_with_room(request, each.room))(each.context)) for each in history.starts
    ]
    shortage = history.shortage if history.shortage and history.shortage.room.is_at_least(room) else None

    def measured(context: int) -> Decision:
        decision = decide(context)
        # What the formulas cannot size says nothing of another context.
        if decision.memory.required is None or decision.memory.is_partly_unsized:
            return decision
        longer = [each for each in earlier if each.start.context >= context]
        sources = [min(longer, key=lambda each: each.start.context)] if longer else earlier
        memories = (
            _corrected(backend, decision, each) for each in sources if longer or history.reaches_further
        )
        return replace(decision, memory=max(memories, key=_most_needed, default=decision.memory))

    if not shortage:
        return measured
    failed = measured(shortage.context).memory
    # Ranges that had allowed for the failure still hold.
    was_foreseen = failed.fits is False or failed.is_tight
    trusted = shortage.context if was_foreseen and not shortage.longest else safe_context(shortage)

    def bounded(context: int) -> Decision:
        decision = measured(context)
        if context >= shortage.context:
            memory = replace(decision.memory, outcome=Outcome.RAN_OUT, basis=Basis.MEASURED)
            return replace(decision, memory=memory)
        if context <= trusted or history.has_started(context, room):
            return decision
        return replace(decision, memory=replace(decision.memory, outcome=Outcome.DOUBTFUL))

    return bounded


def safe_context(shortage: Shortage) -> int:
    """Unless the engine says by how much it fell short, halving ends the failures soonest."""
    said = shortage.longest or 0
    return (said if 0 < said < shortage.context else shortage.context // 2) // STEP * STEP


def completed(backend: Backend, decision: Decision) -> Decision:
    """With the figures of a start at this very context, where the formulas have none."""
    memory = decision.memory
    start = {each.context: each for each in history_of(decision.request).starts}.get(
        decision.settings.context
    )
    if not start or memory.outcome or not (memory.required is None or memory.is_partly_unsized):
        return decision
    sized = [part for part in memory.parts if (part.role, part.place) != (Role.UNSIZED, memory.place)]
    now = replace(decision, memory=replace(memory, parts=tuple(sized), may_be_less=False))
    resolved = backend.resolve(_with_room(now.request, start.room), now.resolved.k, now.resolved.v)
    then = backend.memory(resolved, now.settings)
    planned = replace(now, memory=replace(now.memory, budget_bytes=then.budget_bytes))
    corrected = _corrected(backend, now, _Earlier(start, planned))
    is_known = corrected.outcome or (corrected.basis is Basis.MEASURED and corrected.required)
    return replace(decision, memory=corrected) if is_known else decision


def without_settled(backend: Backend, decision: Decision, findings: list[Finding]) -> list[Finding]:
    if decision.memory.outcome is not Outcome.STARTED:
        return findings
    settled = {rule.code for rule in (*SETTLED_BY_THE_ENGINE, backend.unsized_rule)}
    return [finding for finding in findings if finding.code not in settled]


def _with_room(request: Request, room: Room) -> Request:
    gpus = (replace(gpu, free_bytes=free or None) for gpu, free in zip(request.gpus, room.gpus, strict=False))
    machine = replace(request.machine, free_ram_bytes=room.host or None)
    return replace(request, gpus=tuple(gpus), machine=machine)


def _most_needed(memory: Memory) -> int:
    return memory.required.high if memory.required else 0


def _corrected(backend: Backend, now: Decision, earlier: _Earlier) -> Memory:
    start, then = earlier.start, earlier.planned.memory
    if now.memory.kv_is_fixed != then.kv_is_fixed:
        sized = None
    elif then.kv_is_fixed:
        sized = _with_fixed_cache(backend, now, earlier)
    else:
        sized = _with_filled_share(now, earlier)
    memory = replace(sized, basis=Basis.MEASURED) if sized else now.memory
    if now.settings.context > start.context or not room_of(now.request).is_at_least(start.room):
        return memory
    # RAM can be overcommitted, and a server can grow once it is busy, so a start does not prove all.
    if memory.kv_is_fixed and memory.required and memory.budget_bytes:
        unlogged = backend.unlogged(earlier.planned) if sized else None
        if memory.required.low + (unlogged.more_when_busy if unlogged else 0) > memory.budget_bytes:
            return memory
    is_repeat = now.settings.context == start.context
    capacity = start.capacity_tokens if is_repeat and not sized else memory.capacity_tokens
    return replace(memory, outcome=Outcome.STARTED, basis=Basis.MEASURED, capacity_tokens=capacity)


def _logs_it_all(decision: Decision) -> bool:
    """With a second model or a further stage, a logged size may be that of any one of them."""
    request, parts = decision.request, {part.name for part in decision.memory.parts}
    has_more = request.companions or decision.settings.speculation or "projector" in parts
    return not has_more and request.options.parallel.pipeline == 1


def _with_weights(now: Decision, start: Start) -> Memory:
    """One exact figure for each part. What they leave out of the measured whole counts as overhead."""
    memory, predicted = now.memory, now.memory.weights
    logged = start.weights_bytes if _logs_it_all(now) else None
    if memory.place is Place.HOST and predicted and (logged or 0) > predicted.high * (1 + _ROUNDING_SHARE):
        return memory  # weights that are repacked are logged twice
    own = [part for part in memory.parts if (part.role, part.place) == (Role.WEIGHTS, memory.place)]
    for part in own:
        memory = memory.with_part(part.name, part.role, part.size and part.size.likely)
    if not logged:
        return memory
    rest = logged - sum(part.size.likely for part in own if part.size and part.name != "weights")
    can_stay_on_disk = memory.place is Place.HOST and not (predicted and predicted.low)
    return memory.with_weights(Span(0 if can_stay_on_disk and now.memory.kv_is_fixed else rest, rest, rest))


def _with_totals(memory: Memory, cache_bytes: int, overhead: Span) -> Memory:
    """The main part of each takes up the difference."""

    def others(role: Role, name: str) -> int:
        parts = (part for part in memory.parts if (part.role, part.place) == (role, memory.place))
        return sum(part.size.low for part in parts if part.size and part.name != name)

    rest = overhead + -others(Role.OVERHEAD, "overhead")
    memory = memory.with_overhead(Span(max(0, rest.low), max(0, rest.likely), max(0, rest.high)))
    return memory.with_cache(max(0, cache_bytes - others(Role.CACHE, "cache")))


def _growth(now: Memory, then: Memory) -> Span:
    """Of the overhead, from one context to another."""
    if not (now.overhead and then.overhead):
        return Span.exactly(0)
    new, old = now.overhead, then.overhead
    changes = (new.low - old.low, new.likely - old.likely, new.high - old.high)
    return Span(min(changes), changes[1], max(changes))


def _scaled(measured: int, now: float | None, then: float | None) -> int:
    return round(measured * now / then) if now is not None and then else measured


def _with_fixed_cache(backend: Backend, now: Decision, earlier: _Earlier) -> Memory | None:
    start, then, memory = earlier.start, earlier.planned.memory, _with_weights(now, earlier.start)
    is_whole, unlogged = _logs_it_all(now), backend.unlogged(earlier.planned)
    # An engine that is given the size of its cache may log only a part of it.
    is_logged = is_whole and start.kv_bytes is not None and not (backend.fills_share and then.kv_bytes)
    cache = start.kv_bytes if is_logged else then.kv_bytes
    # The GPUs of a layer split differ, and the fullest need not be the one that was measured.
    if cache is None or not memory.weights or (backend.splits_by_layer and len(now.request.gpus) > 1):
        return None
    working = start.working_bytes if is_whole else None
    held = (start.process_bytes or 0) - memory.weights.likely - cache
    if unlogged and held > (working or 0):
        overhead = Span(held, held, held + unlogged.more_when_busy)
    elif unlogged and working:
        # In RAM, the pages that no prompt touches take no room.
        overhead = Span(working * (memory.place is Place.GPU), working, working + sum(unlogged))
    elif is_whole and start.weights_bytes and then.overhead:
        overhead = then.overhead
    else:
        return None
    size = _scaled(cache, now.memory.kv_bytes, then.kv_bytes)
    return replace(
        _with_totals(memory, size, overhead + _growth(now.memory, then)),
        kv_needed_bytes=_scaled(size, now.memory.kv_needed_bytes, now.memory.kv_bytes),
        capacity_tokens=_scaled(start.capacity_tokens, now.memory.capacity_tokens, then.capacity_tokens),
    )


def _with_filled_share(now: Decision, earlier: _Earlier) -> Memory | None:
    """The overhead is what the weights and the cache left of the budget."""
    start, then, memory = earlier.start, earlier.planned.memory, _with_weights(now, earlier.start)
    tokens, predicted = start.capacity_tokens, _token_bytes(then)
    cache = (start.kv_bytes if _logs_it_all(now) else None) or round(tokens * (predicted or 0))
    if not (cache and memory.weights and memory.budget_bytes and then.budget_bytes):
        return None
    left = then.budget_bytes - memory.weights.likely - cache
    overhead = _growth(now.memory, then) + left
    if now.settings.context > start.context and now.memory.overhead:
        # A new context is compiled anew, which takes memory that a start from the compiler's cache did not.
        overhead = replace(overhead, high=max(overhead.high, now.memory.overhead.likely) + GPU_NOISE_BYTES)
    size = max(0, memory.budget_bytes - memory.weights.likely - overhead.likely)
    each = cache / tokens
    needed = now.memory.kv_needed_bytes
    return replace(
        _with_totals(memory, size, overhead),
        kv_needed_bytes=_scaled(needed, each, predicted)
        if needed
        else round(each * now.settings.context * now.settings.concurrency),
        capacity_tokens=_scaled(round(size / each), predicted, _token_bytes(now.memory)),
    )


def _token_bytes(memory: Memory) -> float | None:
    """Of the capacity that the engine reports. With sliding or recurrent layers it depends on the context."""
    return memory.kv_bytes / memory.capacity_tokens if memory.kv_bytes and memory.capacity_tokens else None
