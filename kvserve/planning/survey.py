"""Memory, longest context and concurrency for each precision: the figures of `kvserve plan`."""

from dataclasses import replace
from typing import NamedTuple

from kvserve.backends.contract.records import Request
from kvserve.core.findings import Changes
from kvserve.core.records import record
from kvserve.planning.cache_types import Pair, changes_for, pair_bits, precision_ladder
from kvserve.planning.context import AUTO_CONTEXT, Decide, largest, longest_context
from kvserve.planning.passed_args import absorb
from kvserve.planning.placement import fastest, for_context_search
from kvserve.planning.plan import Plan
from kvserve.planning.planner import decider, make_plan

_MOST_REQUESTS = 65_536
_CURVE_POINTS = 32


class Point(NamedTuple):
    context: int
    required: int
    on_host: int


@record
class PrecisionOption:
    pair: Pair
    plan: Plan
    max_context: int | None
    max_concurrency: int | None
    """Requests of the surveyed context that are sure to fit at once."""

    def curve(self, longest: int) -> list[Point]:
        """Likely memory at contexts up to `longest`, with a cache of just the needed size."""
        backend, request = self.plan.backend, self.plan.decision.request

        def sized(placed: Request) -> Decide:
            return decider(backend, placed, *self.pair)

        def point(context: int) -> Point | None:
            memory = sized(fastest(backend, request, sized, context))(context).memory
            need = replace(memory, kv_is_fixed=False).required
            return Point(context, need.likely, memory.host_bytes) if need else None

        contexts = sorted({max(1, longest * step // _CURVE_POINTS) for step in range(_CURVE_POINTS + 1)})
        return list(filter(None, map(point, contexts)))


def survey(plan: Plan) -> list[PrecisionOption]:
    """All at one context: the profile's own, or what `auto` aims for before it shrinks to fit."""
    request, settings = plan.decision.request, plan.settings
    usual = min(AUTO_CONTEXT, request.context_limit or AUTO_CONTEXT)
    context = usual if request.options.context == "auto" else settings.context
    pairs = dict.fromkeys([*precision_ladder(plan.backend, request), (settings.k, settings.v)])
    return [_option(plan, pair, context) for pair in sorted(pairs, key=pair_bits, reverse=True)]


def _option(base: Plan, pair: Pair, context: int) -> PrecisionOption:
    backend, facts = base.backend, base.facts
    absorbed = absorb(backend, facts.engine, base.profile)

    def replan(changes: Changes) -> Plan:
        complete = absorbed.completed({**changes_for(pair), "context": context, **changes}, backend)
        return make_plan(base.profile.with_changes(complete), backend, facts, thorough=False)

    def holds(count: int) -> bool:
        return replan({"concurrency": count, "max_requests": None}).memory.fits is True

    plan = replan({})
    most = largest(holds, 1 if "concurrency" in backend.unsupported else _MOST_REQUESTS, step=1)
    is_known = most or plan.memory.fits is False or plan.memory.is_tight
    request = for_context_search(backend, plan.decision.request, lambda each: decider(backend, each, *pair))
    longest = longest_context(request, decider(backend, request, *pair))
    return PrecisionOption(pair, plan, longest, most if is_known else None)
