"""What each flag does to memory: an engine's effects.toml."""

from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvserve.backends.contract.arguments import PassedFlag


class Kind(StrEnum):
    KEY = "key"
    """The flag table turns it into a profile key."""
    MODELLED = "modelled"
    """The engine's rules and memory model read it."""
    NEUTRAL = "neutral"
    SECRET = "secret"
    ADDS = "adds"
    ADDS_HOST = "adds_host"
    FREES = "frees"
    CHANGES = "changes"
    """It adds or frees, by its value."""
    REDEFINES = "redefines"
    """It can change the model or any setting, so no rule on those is sure."""


class Effect(NamedTuple):
    kind: Kind
    does: str = ""
    """Completes a sentence that begins with the flag. Only the flags that are not sized have it."""


NO_EFFECT = Effect(Kind.NEUTRAL)


class Effects(NamedTuple):
    by_name: Mapping[str, Effect]
    idle_values: Mapping[str, str]
    """The values, with spaces between them, with which a flag does nothing."""

    def of(self, flag: PassedFlag) -> Effect | None:
        """A field of a JSON flag has that flag's effect, and a negated switch none, unless listed."""
        spellings = (flag.name, *(flag.known.names if flag.known and not flag.is_negated else ()))
        names = (*spellings, *(name.partition(".")[0] for name in spellings))
        name = next((name for name in names if name in self.by_name), None)
        if name is None:
            return NO_EFFECT if flag.is_negated else None
        return NO_EFFECT if flag.value in self.idle_values.get(name, "").split() else self.by_name[name]


@cache
def load_effects(path: Path) -> Effects:
    import tomllib

    stored = tomllib.loads(path.read_text("utf-8"))
    by_name: dict[str, Effect] = {}
    for kind in Kind:
        listed = stored.get(kind, {})
        for names, does in ({listed: ""} if isinstance(listed, str) else listed).items():
            by_name |= dict.fromkeys(names.split(), Effect(kind, does))
    return Effects(by_name, stored.get("idle", {}))
