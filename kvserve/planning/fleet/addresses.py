"""The ports and names that servers on one machine cannot share."""

from collections.abc import Iterator, Sequence
from itertools import count

from kvserve.core.findings import Finding
from kvserve.core.network import Address, overlap
from kvserve.planning.fleet import rules
from kvserve.planning.fleet.turns import completed
from kvserve.planning.plan import Plan

_PORTS_TRIED = 500
_LAST_PORT = 65535


def review_names(plans: Sequence[Plan]) -> Iterator[list[Finding]]:
    names = [plan.profile.name for plan in plans]
    taken = set(names)
    for at, name in enumerate(names):
        if name not in names[:at]:
            yield []
            continue
        other = next(each for number in count(2) if (each := f"{name[:90]}-{number}") not in taken)
        taken.add(other)
        message = f"An earlier server is named {name} too."
        yield [rules.NAME.found(message, field="name", fix=f"Name this one {other}.", set={"name": other})]


def review_ports(plans: Sequence[Plan]) -> Iterator[list[Finding]]:
    """A fix names a port that no other server has, nor gets from its own fix."""
    fixed = list(plans)
    for at, plan in enumerate(plans):
        if not (clash := _clash(plan, plans[:at])):
            yield []
            continue
        first, others = plan.decision.options.server.port_number, [*fixed[:at], *fixed[at + 1 :]]
        ports = range(first + 1, min(first + _PORTS_TRIED, _LAST_PORT + 1))
        if port := next((port for port in ports if not _clash(plan.on_port(port), others)), None):
            fixed[at] = plan.on_port(port)
        fix = f"Use port {port}, or auto." if port else "Give one of the two another port."
        changes = completed(plan, {"server.port": port}) if port else None
        yield [rules.PORT.found(clash, field="server.port", fix=fix, set=changes)]


def _addresses(plan: Plan) -> dict[Address, str]:
    server = plan.decision.options.server
    own = {} if server.port == "auto" else {Address(server.host, server.port): "for clients"}
    inner = plan.backend.inner_addresses(plan.decision)
    return dict.fromkeys(inner, f"inside {plan.backend.title}") | own


def _clash(plan: Plan, others: Sequence[Plan]) -> str | None:
    clashes = (
        f"It needs port {ours.port} on {ours.host} {use}, "
        f"and {other.profile.name} has it on {theirs.host} {its}."
        for other in others
        for theirs, its in _addresses(other).items()
        for ours, use in _addresses(plan).items()
        if overlap(ours, theirs)
    )
    return next(clashes, None)
