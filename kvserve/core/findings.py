"""Rules, and the findings that they yield. `check`, `explain` and the docs share these records."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from types import ModuleType

from kvserve.core.records import record
from kvserve.core.releases import ALL_RELEASES, Releases
from kvserve.core.secrets import Mask, secrets_of

Changes = Mapping[str, object]
"""Dotted profile keys and their new values, applied in order. None unsets a key."""


class Severity(StrEnum):
    ERROR = "error"  # known not to work: blocks a launch
    WARNING = "warning"  # runs, but not as asked or at a cost: fails only --strict
    INFO = "info"


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    field: str | None
    message: str
    fix: str | None
    set: Changes | None
    unknown: bool = False
    """Something could not be decided, so the verdict cannot be "yes"."""
    accepted: bool = False
    """A warning that the profile's `accept` lets pass `--strict`."""

    def __repr__(self) -> str:
        return f"<Finding {self.severity} {self.code}>"

    @property
    def shown_set(self) -> Changes | None:
        """A change that repeats a secret is not shown: masked, it would make *** the key."""
        return self.set if self.set and not secrets_of(self.set) else None

    def doubted(self) -> "Finding":
        return replace(self, severity=Severity.WARNING, unknown=True)

    def masked(self, mask: Mask) -> "Finding":
        return replace(self, message=mask.text(self.message), fix=self.fix and mask.text(self.fix))

    def as_json(self) -> dict[str, object]:
        return {
            "code": self.code,
            "severity": self.severity.value,
            "field": self.field,
            "message": self.message,
            "fix": self.fix,
            "set": dict(changes) if (changes := self.shown_set) else None,
            **({"accepted": True} if self.accepted else {}),
        }


@record
class Rule:
    """One thing that a check can find. The code is public and never changes."""

    code: str
    severity: Severity
    title: str
    explanation: str
    evidence: str = ""
    """The engine's source file and release, or the run, that shows it."""
    releases: Releases = ALL_RELEASES
    unknown: bool = False

    def found(
        self,
        message: str,
        *,
        field: str | None = None,
        fix: str | None = None,
        set: Changes | None = None,
        severity: Severity | None = None,
    ) -> Finding:
        return Finding(self.code, severity or self.severity, field, message, fix, set, self.unknown)


def rules_in(*modules: ModuleType) -> tuple[Rule, ...]:
    found = (value for module in modules for value in vars(module).values() if isinstance(value, Rule))
    return tuple(dict.fromkeys(found))


def set_arguments(changes: Changes) -> str:
    """The changes as they are typed on a command line."""
    pairs = (
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in changes.items()
    )
    return " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
