"""One table per engine maps profile keys to flags. `render`, `import` and the docs all read it."""

import re
from collections.abc import Callable, Iterable, Sequence

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Decision
from kvserve.core.records import record
from kvserve.core.releases import ALL_RELEASES, Releases

Written = str | int | float | bool | Sequence[str] | None
"""A flag's values. True is the bare switch; False and None leave the flag out."""


@record
class Flag:
    name: str
    key: str | None
    """The profile key that it carries. None: kvserve's own default, which `args` may replace."""
    write: Callable[[Decision], Written]
    read: Callable[[PassedFlag], object] | None = None
    """The key's value, or None where the profile cannot say it. Raises ValueError on a bad value."""
    note: str = ""
    releases: Releases = ALL_RELEASES
    is_part: Callable[[PassedFlag], bool] = lambda _: False
    """Whether another flag gives a part of this one's value, and so stands for its key too."""


def write_flags(table: Iterable[Flag], decision: Decision) -> list[str]:
    """Our flags, but for those that the passed-through args replace."""
    request = decision.request
    words: list[str] = []
    for flag in table:
        if request.release not in flag.releases or request.passed.last(flag.name):
            continue
        value = flag.write(decision)
        if value is True:
            words.append(flag.name)
        elif isinstance(value, list | tuple):
            words += [flag.name, *value] if value else []
        elif value is not None and value is not False:
            words += [flag.name, _number(value) if isinstance(value, float) else str(value)]
    return words


def _number(value: float) -> str:
    return f"{value:.10f}".rstrip("0").rstrip(".")


def above_one(count: int) -> int | None:
    return count if count > 1 else None


def explicit(value: int | str) -> int | None:
    """A number that the profile gives, where it could also say `auto`."""
    return value if isinstance(value, int) else None


def as_text(flag: PassedFlag) -> str:
    return flag.value


def as_int(flag: PassedFlag) -> int:
    if not re.fullmatch(r"-?\d{1,15}", flag.value, re.ASCII):
        raise ValueError("it takes a plain whole number")
    return int(flag.value)


def as_float(flag: PassedFlag) -> float:
    if not re.fullmatch(r"\d{1,15}\.?\d*|\.\d+", flag.value, re.ASCII):
        raise ValueError("it takes a plain number")
    return float(flag.value)


def as_switch(flag: PassedFlag) -> bool:
    return not flag.is_negated


def as_suffixed(units: dict[str, int]) -> Callable[[PassedFlag], int]:
    """A number with one of the engine's own suffixes, which are not kvserve's."""

    def read(flag: PassedFlag) -> int:
        match = re.fullmatch(r"(-?\d{1,15}(?:\.\d+)?)([A-Za-z]*)", flag.value, re.ASCII)
        if not match or (match[2] not in units and (match[2] or "." in match[1])):
            raise ValueError(f"it takes a whole number, or one that ends in {', '.join(units)}")
        return int(float(match[1]) * units.get(match[2], 1))

    return read
