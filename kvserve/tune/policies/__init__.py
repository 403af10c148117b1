"""Each engine's rules for reusing and evicting prefixes, in a module named as its backend's package."""

from importlib import import_module
from importlib.util import find_spec

from kvserve.core.engines import ENGINES
from kvserve.planning.plan import Plan
from kvserve.tune.policies.contract import Cache, NotModelled


def cache_of(plan: Plan, capacity: int | None = None) -> Cache:
    """`capacity` is what a started engine has reported. Raises NotModelled."""
    model, module = plan.decision.request.model, f"{__name__}.{ENGINES[plan.backend.name].package}"
    capacity = capacity or plan.memory.capacity_tokens
    if not find_spec(module):
        raise NotModelled(f"the cache of {plan.backend.title} is not simulated")
    if model.is_recurrent or model.has_window:
        kind = "recurrent" if model.is_recurrent else "sliding-window"
        raise NotModelled(
            f"a model with {kind} layers resumes only at certain tokens, which is not simulated"
        )
    if not capacity:
        raise NotModelled("`kvserve check` finds no size for the cache")
    if plan.decision.request.workers.copies > 1:
        raise NotModelled("it depends on which copy of the model gets each request")
    cache: Cache = import_module(module).cache_of(plan, capacity)
    return cache
