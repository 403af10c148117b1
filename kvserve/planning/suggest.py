"""The best profile for a model on a machine: `kvserve init`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from kvserve.core.errors import CheckFailed
from kvserve.core.findings import Changes
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.units import format_size, tokens_literal
from kvserve.model.shape import shape_of
from kvserve.planning.api import candidate_backends
from kvserve.planning.cache_types import Pair, describe_pair, precision_ladder
from kvserve.planning.context import AUTO_CONTEXT
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.planning.workers import divides_heads
from kvserve.profile.loading import Profile
from kvserve.profile.schema import ENGINE_KEYS, FORMAT_VERSION

_FRACTIONS = (None, 0.9, 0.95, 0.8, 0.6, 0.4)
"""The engine's default, then more for a large model, then less for a GPU that others use."""


@dataclass(frozen=True)
class Suggestion:
    plan: Plan
    tree: dict[str, Any]
    reasons: dict[str, str]
    """By dotted key."""


def suggest(wishes: Profile, gatherer: Gatherer) -> Suggestion:
    """Keeps every key that `wishes` sets, and chooses the rest. Raises CheckFailed if nothing passes."""
    refusals = []
    for backend in candidate_backends(wishes, gatherer):
        profile = wishes.with_changes({"backend": backend.name})
        facts = gatherer.facts(backend, profile)
        base = make_plan(profile, backend, facts)
        trials = (
            make_plan(profile.with_changes(each), backend, facts, thorough=False) for each in _trials(base)
        )
        doubtful = None
        for plan in trials:
            if plan.ok and plan.memory.fits:
                return _explained(plan, base)
            doubtful = doubtful or (plan if plan.ok else None)
        if doubtful:
            return _explained(doubtful, base)
        refusals.append(base)
    raise CheckFailed(refusals[0].errors or refusals[0].findings)


def _trials(base: Plan) -> Iterator[Changes]:
    """Best first: the full context at the widest type, and a shorter context before 4-bit keys."""
    request, options = base.decision.request, base.decision.options
    is_chosen = any(options.sets(f"kv_cache.{key}") for key in ("precision", "k", "v"))
    ladder = [] if is_chosen else precision_ladder(base.backend, request)
    safe = [_as_classes(pair) for pair in ladder if NOMINAL_BITS[pair[0]] > 4] or [{}]
    risky = [_as_classes(pair) for pair in ladder if NOMINAL_BITS[pair[0]] <= 4]
    if options.context != "auto":
        types = [*safe, *risky]
    else:
        usual = min(AUTO_CONTEXT, request.context_limit or base.settings.context)
        shortened = [each | {"context": "auto"} for each in safe if "kv_cache.v" not in each][-1:]
        types = [*(each | {"context": usual} for each in safe), *shortened]
    is_split = not base.backend.splits_by_layer and bool(request.gpus)
    sizes = range(2, len(request.machine.gpus) + 1) if is_split and not options.sets("parallel") else ()
    splits = [{}, *({"parallel.tensor": size} for size in sizes if divides_heads(request, size))]
    shares = _FRACTIONS if is_split and not options.sets("memory_fraction") else (None,)
    for cache, split, share in product(types, splits, shares):
        yield {**cache, **split, **({"memory_fraction": share} if share else {})}


def _as_classes(pair: Pair) -> dict[str, object]:
    """Classes, unlike exact types, carry over to another engine or GPU."""
    k, v = (f"{min(16, NOMINAL_BITS[kind])}bit" for kind in pair)
    return {"kv_cache.precision": k} | ({} if k == v else {"kv_cache.v": v})


def _explained(plan: Plan, base: Plan) -> Suggestion:
    backend, settings, model = plan.backend, plan.settings, plan.facts.model.model
    chosen = plan.profile.as_tree(backend.name)
    own = {key: chosen.pop(key) for key in ENGINE_KEYS if key in chosen}
    if model.layers:
        chosen["model"] = {**chosen["model"], "shape": shape_of(model)}
    context = tokens_literal(settings.context)
    chosen |= {"context": int(context) if context.isdigit() else context, "concurrency": settings.concurrency}
    order = ("backend", "model", "context", "concurrency", "memory_fraction", "kv_cache")
    tree = {"version": FORMAT_VERSION} | {key: chosen[key] for key in order if key in chosen} | chosen
    return Suggestion(plan, tree | ({"backends": {backend.name: own}} if own else {}), _reasons(plan, base))


def _reasons(plan: Plan, base: Plan) -> dict[str, str]:
    settings, memory, asked = plan.settings, plan.memory, base.decision.options
    limit, pair = plan.decision.request.context_limit, (settings.k, settings.v)
    if asked.context != "auto":
        context = "As asked."
    elif settings.context == limit:
        context = "The model's limit."
    elif settings.context < AUTO_CONTEXT:
        context = "The longest that fits." if memory.fits else "A cautious length: the fit is not certain."
    else:
        context = "The usual length; `max` takes the longest that fits."
    if asked.sets("kv_cache.precision") or asked.sets("kv_cache.k") or asked.sets("kv_cache.v"):
        precision = "as asked"
    elif min(map(NOMINAL_BITS.__getitem__, pair)) >= 16:
        precision = "so no quality is lost"
    else:
        precision = "the highest precision that fits; `kvserve compare` measures what it costs"
    size = f" The requests need {format_size(memory.kv_needed_bytes)}." if memory.kv_needed_bytes else ""
    presence = "installed here" if plan.facts.engine.is_installed else "assumed"
    reasons = {
        "backend": f"Checked for {plan.backend.title} {plan.facts.engine.release} ({presence}).",
        "model.shape": "Used only when the model's own metadata cannot be read.",
        "context": f"Tokens for one request. {context}",
        "concurrency": "Requests of that length that must fit at the same time.",
        "kv_cache.precision": f"{describe_pair(pair)} here, {precision}.{size}",
        "kv_cache.v": "Values bear 4 bits better than keys do.",
    }
    if not asked.sets("memory_fraction"):
        reasons["memory_fraction"] = "It does not fit with the engine's default share."
    if not asked.sets("parallel"):
        reasons["parallel.tensor"] = "The fewest GPUs that hold it, and that the heads divide over."
    return reasons
