"""Engine releases and ranges of them."""

import re
from dataclasses import dataclass, field
from functools import cache

from packaging.version import InvalidVersion, Version

from kvserve.core.records import record


@dataclass(frozen=True, order=True)
class Release:
    """llama.cpp's build numbers (b7700) sort before its dotted versions, which came later."""

    order: tuple[int, ...]
    text: str = field(compare=False)

    def __str__(self) -> str:
        return self.text

    @property
    def is_build(self) -> bool:
        return self.order[0] == 0

    @property
    def series(self) -> tuple[int, ...]:
        """The major and minor number."""
        return self.order[1:3]


@cache
def release(text: str) -> Release:
    """Read `0.26.0`, `v1.0.0-dev` or `b7700`. A pre-release counts as the release that it leads to."""
    text = text.strip()
    if build := re.fullmatch(r"[bB]?(\d{3,6})", text):
        return Release((0, int(build[1])), f"b{build[1]}")
    try:
        numbers = Version(text).release
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a release; write it like 0.26.0 or b7700") from None
    return Release((1, *(*numbers, 0, 0)[:3]), text.lstrip("vV"))


@record
class Releases:
    """From `since` up to, but not including, `before`."""

    since: str | None = None
    before: str | None = None

    def __contains__(self, candidate: Release) -> bool:
        if self.since and candidate < release(self.since):
            return False
        return not self.before or candidate < release(self.before)

    def __str__(self) -> str:
        ends = [f"{word} {end}" for word, end in (("from", self.since), ("before", self.before)) if end]
        return ", ".join(ends) or "all"


@record
class Change(Releases):
    """The releases in which an engine behaves in one way. An engine's history.py names each."""

    evidence: str = field(kw_only=True)
    """The engine's source file, or the run, that shows it."""


ALL_RELEASES = Releases()
