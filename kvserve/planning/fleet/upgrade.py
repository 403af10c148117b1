"""What another release of its engine changes for a profile."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS, parse_backend
from kvserve.core.errors import UsageError
from kvserve.core.findings import Finding
from kvserve.core.records import record
from kvserve.core.releases import Release, release
from kvserve.core.secrets import Mask
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer, has_numbered
from kvserve.planning.plan import Plan

_MEMORY_FIELDS = ("capacity_tokens", "max_context", "basis")


class Difference(NamedTuple):
    name: str
    """Of a field in the JSON of `check`."""
    before: Any
    after: Any


@record
class Upgrade:
    before: Plan
    after: Plan

    @property
    def differences(self) -> list[Difference]:
        old, new = _figures(self.before), _figures(self.after)
        return [Difference(name, old[name], new[name]) for name in old if old[name] != new[name]]

    @property
    def findings(self) -> tuple[list[Finding], list[Finding]]:
        """Those that come, and those that go."""
        return _only_in(self.after, self.before), _only_in(self.before, self.after)

    @property
    def flags(self) -> tuple[list[str], list[str]]:
        """Those that come, and those that go, with their values. A variable counts as a flag."""
        old, new = _flags(self.before), _flags(self.after)
        return [each for each in new if each not in old], [each for each in old if each not in new]

    def as_json(self) -> dict[str, object]:
        (added, removed), (new_flags, old_flags) = self.findings, self.flags
        return {
            "before": self.before.as_json(),
            "changes": [each._asdict() for each in self.differences],
            "findings": {"added": [each.code for each in added], "removed": [each.code for each in removed]},
            "flags": {"added": new_flags, "removed": old_flags},
        }


def on_release(plan: Plan, wanted: str | None, *, uses_answers: bool = True) -> Plan:
    """The same engine on the same machine. With no release, the one that is pinned or installed."""
    profile = plan.profile.with_changes({"backend": plan.backend.name})
    return plan_with(profile, Gatherer(plan.facts.machine, wanted, uses_answers=uses_answers))


def _figures(plan: Plan) -> dict[str, object]:
    document = plan.as_json()
    memory = {name: document["memory"][name] for name in _MEMORY_FIELDS}
    return {"verdict": plan.verdict, **document["settings"], **memory}


def _only_in(plan: Plan, other: Plan) -> list[Finding]:
    known = {(each.code, each.severity, each.field) for each in other.findings}
    return [each for each in plan.findings if (each.code, each.severity, each.field) not in known]


def _flags(plan: Plan) -> list[str]:
    engine, launch, mask = plan.facts.engine, plan.launch, Mask(plan.profile.secrets)
    flags = plan.backend.grammar(engine).split(launch.argv[len(engine.command) :])
    variables = [f"{name}={value}" for name, value in launch.env.items()]
    return [*(" ".join(mask.words(flag.words)) for flag in flags), *map(mask.text, variables)]


def read_upgrade(text: str) -> tuple[str, Release]:
    """`0.35.0`, or `vllm@0.35.0`."""
    name, _, number = text.rpartition("@")
    try:
        return parse_backend(name or "auto"), release(number)
    except ValueError as error:
        raise UsageError(f"--upgrade: {error}") from None


def owners_of(wanted: Release) -> list[str]:
    """The engines whose numbering it is in. A release after the known ones follows the nearest of them."""
    backends = list(map(get_backend, BACKENDS))
    owners = [each.name for each in backends if has_numbered(each, wanted)]
    older = [each for each in backends if each.newest.series[0] == wanted.series[0] and each.newest < wanted]
    nearest = max((each.newest.series for each in older), default=None)
    return owners or [each.name for each in older if each.newest.series == nearest]


def is_for_another_engine(plan: Plan) -> bool:
    """In a mixed fleet, --engine-version concerns only the engine whose numbering it is in."""
    owners = owners_of(plan.facts.engine.release)
    return bool(owners) and plan.backend.name not in owners


def engine_to_upgrade(named: str, wanted: Release, in_use: Collection[str]) -> str:
    owners: Sequence[str] = [named] if named != "auto" else owners_of(wanted) or BACKENDS
    meant = [name for name in owners if name in in_use]
    if len(meant) == 1:
        return meant[0]
    if meant:
        choices = " or ".join(f"{name}@{wanted}" for name in meant)
        raise UsageError(f"--upgrade {wanted} could be for several of these engines; write {choices}")
    raise UsageError(
        f"--upgrade {wanted} is for {' or '.join(owners)}, which no profile uses; "
        f"name another engine as in --upgrade {min(in_use)}@RELEASE"
    )
