"""A profile in the making."""

from dataclasses import dataclass, field
from typing import Any

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.core.errors import ProfileError
from kvserve.importing.records import Note, warning
from kvserve.importing.variables import missing_in, shown
from kvserve.profile.loading import load_profile
from kvserve.profile.schema import ENGINE_KEYS, Options
from kvserve.profile.sections import keys_of


@dataclass
class Draft:
    backend: str
    settings: dict[str, object] = field(default_factory=dict)
    """By dotted key, with the engine's own keys, such as `env`, among them."""
    args: list[PassedFlag] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    missing: dict[str, list[str]] = field(default_factory=dict)
    """Each reference that has no value, with what it cost."""

    def fault_in(self, key: str, value: object) -> str | None:
        """Why a profile would refuse this."""
        try:
            load_profile(Draft(self.backend, {"model.hf": "org/model", key: value}).tree())
        except ProfileError as error:
            return str(error).splitlines()[0].split(": ", 2)[-1]
        return None

    def set_if_valid(self, key: str, value: object, written: str) -> bool:
        if fault := self.fault_in(key, value):
            self.leave_out(written, fault)
        else:
            self.settings[key] = value
        return not fault

    def leave_out(self, written: str, reason: str) -> None:
        self.notes.append(warning(f"{shown(written)[:200]} is left out: {reason.rstrip('.')[:300]}."))

    def lacks_values(self, what: str, *words: str) -> bool:
        references = [reference for word in words for reference in missing_in(word)]
        for reference in references:
            self.missing.setdefault(reference, []).append(what)
        return bool(references)

    def tree(self) -> dict[str, Any]:
        """In the order of the profile's reference."""
        words = [word for flag in self.args for word in flag.words]
        settings = {"backend": self.backend, **self.settings, **({"args": words} if words else {})}
        tree: dict[str, Any] = {}
        for key in sorted(settings, key=_position):
            *parents, last = placed(key, self.backend).split(".")
            section = tree
            for parent in parents:
                section = section.setdefault(parent, {})
            section[last] = settings[key]
        return tree


def placed(key: str, backend: str) -> str:
    return f"backends.{backend}.{key}" if key in ENGINE_KEYS else key


def _position(key: str) -> tuple[int, int]:
    first, _, second = key.partition(".")
    section = keys_of(Options)[first].section
    inner = list(keys_of(section)) if section else []
    return list(keys_of(Options)).index(first), inner.index(second) if second in inner else 0
