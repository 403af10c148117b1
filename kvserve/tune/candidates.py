"""Other settings that fit this machine, and what each would do with the traffic."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kvserve.compare.variants import changed
from kvserve.core.findings import Changes
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.units import GIB, MIB, round_up, size_literal
from kvserve.planning.cache_types import precision_ladder
from kvserve.planning.offload import most_offload
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.tune.policies import cache_of
from kvserve.tune.policies.contract import NotModelled
from kvserve.tune.traffic import Traffic

_CONTEXT_STEP = 1024
_MOST_UNKNOWN_RAM = 64 * GIB
"""A machine whose RAM is not known is taken to have this much, or a few times its GPUs' cache."""
_MOST_SLOTS = 64


@dataclass(frozen=True)
class Figures:
    """None is what the input, or the model of the engine, cannot tell."""

    context: int | None
    capacity_tokens: int | None
    refused: float | None
    hit_rate: float | None = None
    preemptions: int | None = None


@dataclass(frozen=True)
class Candidate:
    changes: Changes
    plan: Plan
    figures: Figures
    is_proved: bool = True

    @property
    def bits(self) -> float:
        return _bits(self.plan.settings.k, self.plan.settings.v)


def _bits(k: str, v: str) -> float:
    return min(16, NOMINAL_BITS[k], NOMINAL_BITS[v])


def judge(changes: Changes, plan: Plan, traffic: Traffic, clients: int) -> Candidate:
    context = plan.settings.context
    figures = Figures(context, plan.memory.capacity_tokens, traffic.refused(context))
    try:
        cache = cache_of(plan)
    except NotModelled:
        return Candidate(changes, plan, figures)
    figures = replace(figures, refused=traffic.refused(cache.longest))
    if traffic.has_prefixes and (served := cache.served(traffic.requests)):
        outcome = cache.simulate(served, clients)
        figures = replace(figures, hit_rate=outcome.hit_rate(served), preemptions=outcome.preemptions)
    return Candidate(changes, plan, figures, cache.is_proved)


def needed_context(traffic: Traffic, quantile: str) -> int | None:
    """From histograms, which do not pair a prompt with its answer, it is the sum of the two."""
    prompt, output, total = (traffic.lengths[name][quantile] for name in ("prompt", "output", "total"))
    length = total or (prompt and output and prompt + output)
    return round_up(length, _CONTEXT_STEP) if length else None


class Search:
    """The context comes first, as a refused request has no hit rate. The other keys are varied from there."""

    def __init__(self, present: Plan, traffic: Traffic) -> None:
        self._present, self._traffic = present, traffic
        self._found: dict[object, tuple[Changes, Plan]] = {_identity(present): ({}, present)}

    def candidates(self, *, has_hit_rate: bool, running: int | None) -> list[tuple[Changes, Plan]]:
        """The smallest changes first. `running` is how many requests at once cause preemptions."""
        present = self._present
        for precision in self._precisions():
            changes, plan = self._with_context(precision)
            if plan and has_hit_rate:
                roomy = [*self._more_slots(changes, plan), *self._more_cache(changes, plan)]
                offloads = [{"kv_cache.offload": size_literal(size)} for size in _offload_sizes(plan)]
                fewer = [_capped(plan, running // 2)] if running and running > 1 else []
                # At another precision, only the most that it allows is of interest.
                for more in [*roomy[-1:], *offloads[-1:]] if precision else [*roomy, *offloads, *fewer]:
                    self._try({**changes, **more})
        return [found for found in self._found.values() if found[1] is not present]

    def _plan(self, changes: Changes, *, thorough: bool = False) -> Plan:
        present = self._present
        return make_plan(changed(present, changes), present.backend, present.facts, thorough=thorough)

    def _try(self, changes: Changes) -> Plan | None:
        plan = self._plan(changes)
        if not self._fits(plan):
            return None
        return self._found.setdefault(_identity(plan), (changes, plan))[1]

    def _fits(self, plan: Plan) -> bool:
        is_unsized = self._present.memory.fits is None and not plan.memory.is_tight
        return plan.ok and (bool(plan.memory.fits) or is_unsized)

    def _precisions(self) -> Iterator[Changes]:
        yield {}
        present, options = self._present, self._present.decision.options
        ladder = precision_ladder(present.backend, present.decision.request)
        own = _bits(present.settings.k, present.settings.v)
        for bits in (8, 4):
            if bits < own and any(_bits(*pair) == bits for pair in ladder):
                keys = [key for key in ("kv_cache.k", "kv_cache.v") if options.sets(key)]
                yield dict.fromkeys(["kv_cache.precision", *keys], f"{bits}bit")

    def _with_context(self, precision: Changes) -> tuple[Changes, Plan | None]:
        """Tries the contexts that the traffic calls for, and returns the longest that fits."""
        own, traffic = self._present.settings.context, self._traffic
        refuses = traffic.refused(own) != 0 and not traffic.are_bounds
        is_kept = not precision or isinstance(self._present.decision.options.context, int)
        same = precision if is_kept else {**precision, "context": own}
        best = same, self._try(same)
        longest = self._plan(precision, thorough=True).max_context if refuses or not best[1] else None
        limit = longest or self._present.decision.request.context_limit
        for quantile in ("max",) if precision else ("p99", "max"):
            needed = needed_context(traffic, quantile)
            if needed and limit and limit < needed:
                needed = limit if limit < _CONTEXT_STEP else limit - limit % _CONTEXT_STEP
            is_wanted = needed and (not best[1] or (refuses and needed > own))
            if is_wanted and (plan := self._try(changes := {**precision, "context": needed})):
                best = changes, plan
        return best

    def _more_slots(self, changes: Changes, plan: Plan) -> Iterator[Changes]:
        """For an engine that allocates by slot. A context that no request needs makes room for more."""
        if plan.backend.fills_share:
            return
        context = min(plan.settings.context, needed_context(self._traffic, "max") or plan.settings.context)
        for slots in (plan.settings.concurrency * times for times in (2, 4)):
            cap = plan.decision.options.max_requests
            more = {"concurrency": slots} | ({"max_requests": slots} if cap and cap < slots else {})
            is_fixed = isinstance(plan.decision.options.context, int)
            for length in (plan.settings.context, context) if slots <= _MOST_SLOTS else ():
                tried = more | ({} if is_fixed and length == plan.settings.context else {"context": length})
                if self._fits(self._plan({**changes, **tried})):
                    yield tried
                    break

    def _more_cache(self, changes: Changes, plan: Plan) -> Iterator[Changes]:
        """For a profile that holds the cache below the engine's share."""
        if plan.backend.fills_share and (size := plan.decision.cache_size):
            for times in (2, 4):
                more = {"kv_cache.size": size_literal(round_up(size * times, MIB))}
                if self._fits(self._plan({**changes, **more})):
                    yield more


def _capped(plan: Plan, most: int) -> Changes:
    return {"max_requests": most} | ({"concurrency": most} if most < plan.settings.concurrency else {})


def _offload_sizes(plan: Plan) -> list[int]:
    """Up to three, in powers of two. vLLM and SGLang copy the GPU's cache there, so it must be larger."""
    own, most = plan.settings.offload_bytes, most_offload(plan.decision)
    if own is None:
        return []
    gpus = len(plan.decision.request.gpus)
    least = max(own, (plan.memory.kv_bytes or 0) * gpus if plan.backend.fills_share else 0)
    first = 1 << max(least, plan.memory.kv_bytes or 0, MIB).bit_length()
    most = max(_MOST_UNKNOWN_RAM, 4 * first * plan.backend.fills_share) if most is None else most
    return sorted({size for size in (min(first, most), min(4 * first, most), most) if size > 1.25 * least})


def _identity(plan: Plan) -> object:
    return plan.settings, plan.memory.capacity_tokens, plan.decision.options.max_requests
