"""Changes that would make servers fit side by side, the least harmful first. Each is planned in full."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kvserve.core.findings import Changes, Severity
from kvserve.planning.context import AUTO_CONTEXT, STEP, largest
from kvserve.planning.fleet.turns import changed, handles, in_turn
from kvserve.planning.plan import Plan

Remedy = dict[int, Changes]
"""By the number of the profile that they change."""

_USUAL_SHARE = 0.9
_SHORTEST_CONTEXT = 4096
_WORDS = {
    "gpus": "the GPUs {}",
    "memory_fraction": "a memory fraction of {}",
    "kv_cache.size": "a cache of just the needed size",
    "context": "a context of {:,}",
}


def describe(changes: Changes) -> str:
    return " and ".join(_WORDS[key].format(value) for key, value in changes.items())


def find_remedy(alone: Sequence[Plan], refused: Sequence[int]) -> Remedy | None:
    """It changes the refused profiles alone where that is enough, and else their neighbours too."""
    crowded = {handle for at in refused for handle in handles(alone[at]) or ["host"]}
    sharers = [at for at, plan in enumerate(alone) if crowded.intersection(handles(plan) or ["host"])]

    def candidates() -> Iterator[Remedy]:
        for movers in (refused, sharers):
            yield _spread(alone, movers)
        for movers in (refused, sharers):
            yield _divided(alone, {at: {} for at in movers})
        if any((spread := _spread(alone, sharers)).values()):
            yield _divided(alone, spread)
        longest = max(_kept_context(alone[at]) for at in sharers)
        while True:
            shorter: Remedy = {
                at: {"context": longest} if _kept_context(alone[at]) > longest else {} for at in sharers
            }
            yield _divided(alone, shorter)
            fillers = [at for at in sharers if not alone[at].memory.kv_is_fixed]
            yield _divided(
                alone, shorter | {at: {**shorter[at], "kv_cache.size": "needed"} for at in fillers}
            )
            if longest <= _SHORTEST_CONTEXT:
                return
            longest = max(_SHORTEST_CONTEXT, longest // 2 // STEP * STEP)

    found = next((each for each in candidates() if any(each.values()) and _works(alone, each)), None)
    return found and {at: changes for at, changes in found.items() if changes}


def _kept_context(plan: Plan) -> int:
    """`max` asks for no length of its own, so it may shrink as far as the usual one."""
    context = plan.settings.context
    return min(context, AUTO_CONTEXT) if plan.decision.options.context == "max" else context


def _is_as_good(plan: Plan, alone: Plan, changes: Changes) -> bool:
    known = {finding.code for finding in alone.findings}
    is_clean = all(each.severity is Severity.INFO or each.code in known for each in plan.findings)
    return plan.ok and is_clean and ("context" in changes or plan.settings.context >= _kept_context(alone))


def _works(alone: Sequence[Plan], remedy: Remedy) -> bool:
    plans = [changed(plan, remedy[at]) if remedy.get(at) else plan for at, plan in enumerate(alone)]
    return all(plan.ok for plan in plans) and all(
        _is_as_good(plan, alone[at], remedy.get(at, {}))
        for at, plan in enumerate(in_turn(plans, thorough=False))
    )


def _spread(alone: Sequence[Plan], movers: Sequence[int]) -> Remedy:
    """Each gets the GPUs that the fewest others use."""
    users = Counter(handle for at, plan in enumerate(alone) if at not in movers for handle in handles(plan))
    remedy: Remedy = {}
    for at in movers:
        plan, now = alone[at], handles(alone[at])
        count = min(1, len(now)) if plan.backend.splits_by_layer else len(now)
        visible = [gpu.handle for gpu in plan.decision.request.machine.gpus]
        chosen = sorted(visible, key=lambda handle: (users[handle], handle not in now))[:count]
        remedy[at] = {"gpus": sorted(map(visible.index, chosen))} if set(chosen) != set(now) else {}
        users.update(chosen)
    return remedy


def _divided(alone: Sequence[Plan], base: Remedy) -> Remedy:
    """Each gets the share that it needs, and the same part of what it would take beyond that."""
    fillers = [at for at in base if alone[at].backend.fills_share and handles(alone[at])]
    ranges = {at: _percentages(alone[at], base[at]) for at in fillers}

    def remedy(part: int) -> Remedy:
        shares = {at: (least + (most - least) * part // 100) / 100 for at, (least, most) in ranges.items()}
        return base | {
            at: {**base[at], "memory_fraction": share}
            for at, share in shares.items()
            if share != alone[at].decision.options.memory_fraction
        }

    if not (ranges and _works(alone, remedy(0))):
        return base
    return remedy(largest(lambda part: _works(alone, remedy(part)), 100, step=1))


def _percentages(alone: Plan, changes: Changes) -> tuple[int, int]:
    """Of a GPU: the least with which it runs as well as now, and the most that it is given."""
    most = max(1, round(100 * (alone.decision.options.memory_fraction or _USUAL_SHARE)))

    def bears(cut: int) -> bool:
        return _is_as_good(changed(alone, {**changes, "memory_fraction": (most - cut) / 100}), alone, changes)

    return most - largest(bears, most - 1, step=1), most
