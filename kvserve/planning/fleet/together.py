"""Judge plans as servers that share their machine."""

from collections.abc import Sequence
from dataclasses import replace

from kvserve.core.findings import Finding
from kvserve.core.units import MIB, format_size, size_literal
from kvserve.hardware.machine import Machine
from kvserve.planning.answers import ASK_FAILED
from kvserve.planning.fleet import rules
from kvserve.planning.fleet.addresses import review_names, review_ports
from kvserve.planning.fleet.remedies import describe, find_remedy
from kvserve.planning.fleet.turns import completed, in_turn, ram_held
from kvserve.planning.general import ENGINE_PASSED_OVER
from kvserve.planning.offload import SHARE_OF_SPARE_RAM
from kvserve.planning.plan import Plan

_ADDED_AFTER_PLANNING = (ASK_FAILED.code, ENGINE_PASSED_OVER.code)


def together(plans: Sequence[Plan]) -> list[Plan]:
    """They start in this order. Plans for different targets are on different machines."""
    machines: dict[Machine | None, list[int]] = {}
    for at, plan in enumerate(plans):
        machines.setdefault(None if plan.facts.machine.is_local else plan.facts.machine, []).append(at)
    judged = dict(enumerate(plans))
    for members in machines.values():
        # A profile that fails alone starts no server, but its port and name are meant for one.
        starters = [at for at in members if plans[at].ok]
        judged.update(zip(starters, _sharing_memory([plans[at] for at in starters]), strict=True))
        group = [plans[at] for at in members]
        for at, ports, names in zip(members, review_ports(group), review_names(group), strict=True):
            judged[at] = judged[at].with_findings([*ports, *names])
    return list(judged.values())


def _sharing_memory(alone: Sequence[Plan]) -> list[Plan]:
    plans = [
        plan.with_findings(
            f for f in before.findings if f.code in _ADDED_AFTER_PLANNING and f not in plan.findings
        )
        for before, plan in zip(alone, in_turn(alone, thorough=True), strict=True)
    ]
    refused = [at for at, plan in enumerate(plans) if not plan.ok]
    if not refused:
        return [plan.with_findings(_review_prefixes(plan, plans)) for plan in plans]
    if not (remedy := find_remedy(alone, refused)):
        return plans
    names = [plan.profile.name for plan in plans]
    fix = f"Give {', and '.join(f'{names[at]} {describe(changes)}' for at, changes in remedy.items())}."
    blame = rules.NO_ROOM.found(f"It leaves too little memory for {', '.join(names[at] for at in refused)}.")
    for at in {*refused, *remedy}:
        plan, changes = plans[at], remedy.get(at, {})
        error = plan.errors[0] if plan.errors else blame
        error = replace(error, field=next(iter(changes), None), fix=fix, set=completed(plan, changes) or None)
        plans[at] = replace(plan, findings=plan.findings[len(plan.errors) :]).with_findings([error])
    return plans


def _automatic_offload(plan: Plan) -> int:
    return (plan.settings.offload_bytes or 0) if plan.decision.options.kv_cache.offload == "auto" else 0


def _review_prefixes(plan: Plan, plans: Sequence[Plan]) -> list[Finding]:
    free, sizes = plans[0].facts.machine.free_ram_bytes, list(filter(None, map(_automatic_offload, plans)))
    if free is None or len(plans) < 2 or not _automatic_offload(plan):
        return []
    spare = max(0, free - sum(ram_held(each).low for each in plans))
    if sum(sizes) <= spare:
        return []
    size = int(spare * SHARE_OF_SPARE_RAM / len(sizes)) // MIB * MIB
    return [
        rules.PREFIXES.found(
            f"The servers may keep {format_size(sum(sizes))} of prefixes, and {format_size(spare)} of RAM "
            "stays free beside them.",
            field="kv_cache.offload",
            fix="Give each a size.",
            set=completed(plan, {"kv_cache.offload": size_literal(size)}),
        )
    ]
