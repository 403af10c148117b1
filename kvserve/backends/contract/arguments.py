"""An engine's own flags: which exist in a release, and how a command line splits into them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

from kvserve.core.records import record
from kvserve.core.releases import Release, release

_MOST_VALUES = {"0": 0, "1": 1, "2": 2, "?": 1, "+": 10**6, "*": 10**6}
_LEAST_VALUES = {"1": 1, "2": 2, "+": 1}


@record
class KnownFlag:
    names: tuple[str, ...]
    arity: str
    """As in argparse: 0, 1, 2, ?, + or *."""


@record
class PassedFlag:
    """One flag of a command line, with its values. A stray word has no name."""

    name: str
    """As it was meant: abbreviation expanded, underscores as the engine spells them."""
    values: tuple[str, ...]
    words: tuple[str, ...]
    """As it was written."""
    known: KnownFlag | None = None

    @property
    def value(self) -> str:
        return self.values[0] if self.values else ""

    @property
    def is_negated(self) -> bool:
        """It is the `--no-` or `--disable-` spelling of a switch."""
        if not self.known or self.name == self.known.names[0]:
            return False
        opposite = "--enable-" if self.known.names[0].startswith("--disable-") else "--disable-"
        return self.name.startswith(("--no-", "-no-", opposite))

    @property
    def lacks_value(self) -> bool:
        return bool(self.known and len(self.values) < _LEAST_VALUES.get(self.known.arity, 0))

    def is_called(self, *names: str) -> bool:
        return any(name in (self.known.names if self.known else (self.name,)) for name in names)


class Passed(tuple[PassedFlag, ...]):
    def called(self, *names: str) -> list[PassedFlag]:
        """Every use of these flags, under any spelling."""
        return [flag for flag in self if flag.is_called(*names)]

    def last(self, *names: str) -> PassedFlag | None:
        """The flag that wins, under any of its spellings."""
        return next((flag for flag in reversed(self) if flag.is_called(*names)), None)

    def value(self, *names: str) -> str | None:
        flag = self.last(*names)
        return flag.value if flag else None

    def number(self, *names: str) -> int | None:
        text = self.value(*names) or ""
        return int(text) if re.fullmatch(r"-?\d{1,12}", text, re.ASCII) else None

    def is_on(self, *names: str) -> bool:
        flag = self.last(*names)
        return bool(flag and not flag.is_negated)

    def words_without(self, *dropped: PassedFlag) -> list[str]:
        gone = set(dropped)
        return [word for flag in self if flag not in gone for word in flag.words]


@record
class Grammar:
    """The flags of one release."""

    flags: tuple[KnownFlag, ...]
    is_argparse: bool
    """Takes `--flag=value` and abbreviations."""
    is_exact: bool = True
    """False where the flags are those of neighbouring releases, so an unknown one may yet exist."""

    @cached_property
    def by_name(self) -> dict[str, KnownFlag]:
        return {name: flag for flag in self.flags for name in flag.names}

    def __contains__(self, name: str) -> bool:
        return name in self.by_name

    def full_name(self, written: str) -> str | None:
        if written in self:
            return written
        if not written.startswith("--"):
            return None
        spellings = (written, "--" + written[2:].replace("_", "-"), "--" + written[2:].replace("-", "_"))
        exact = next((name for name in spellings if name in self), None)
        if exact or not self.is_argparse or len(written) < 3:
            return exact
        longer = {flag: name for name, flag in self.by_name.items() if name.startswith(spellings)}
        return next(iter(longer.values())) if len(longer) == 1 else None

    def split(self, words: Sequence[str]) -> Passed:
        return Passed(self._split(words))

    def _split(self, words: Sequence[str]) -> Iterator[PassedFlag]:
        at = 0
        while at < len(words):
            start, word = at, words[at]
            at += 1
            if not _looks_like_flag(word):
                yield PassedFlag("", (word,), (word,))
                continue
            written, equals, attached = word.partition("=")
            # vLLM sets one field of a JSON flag as --flag.field.
            stem, dot, field = (written, "", "") if written in self else written.partition(".")
            name = self.full_name(stem)
            known = self.by_name.get(name or "")
            arity = "*" if known is None else "?" if dot else known.arity
            # llama.cpp takes the next word as a value even where it looks like a flag.
            forced = 0 if self.is_argparse else _LEAST_VALUES.get(arity, 0)
            while not equals and at < len(words) and at - start <= _MOST_VALUES[arity]:
                if _looks_like_flag(words[at]) and at - start > forced:
                    break
                at += 1
            values = (attached,) if equals else tuple(words[start + 1 : at])
            if dot and known:
                known = KnownFlag(tuple(f"{each}.{field}" for each in known.names), arity)
            yield PassedFlag(f"{name or stem}{dot}{field}", values, tuple(words[start:at]), known)


def _looks_like_flag(word: str) -> bool:
    return bool(re.match(r"--?[A-Za-z]", word))


@record
class Catalogue:
    """The flags of the releases that were examined: an engine's flags.json."""

    releases: tuple[Release, ...]
    presence: dict[KnownFlag, str]
    """One character for each release: x where the flag exists."""
    is_argparse: bool
    values: dict[str, dict[str, str]]
    """For each flag that takes only some values: those values, by the releases that take them."""

    def _neighbours(self, wanted: Release) -> tuple[int, ...]:
        before = [at for at, known in enumerate(self.releases) if known <= wanted][-1:]
        after = [at for at, known in enumerate(self.releases) if known >= wanted][:1]
        return (*after, *before)

    def grammar(self, wanted: Release) -> Grammar:
        flags = (
            flag
            for at in self._neighbours(wanted)
            for flag, marks in self.presence.items()
            if marks[at] == "x"
        )
        return Grammar(tuple(flags), self.is_argparse, is_exact=wanted in self.releases)

    def values_of(self, flag: PassedFlag, wanted: Release) -> list[str]:
        """Words, <int> or <float>. It is empty where one of the nearest releases sets no such limit."""
        groups = self.values.get(flag.known.names[0], {}) if flag.known else {}
        taken = [
            {value for marks, values in groups.items() if marks[at] == "x" for value in values.split()}
            for at in self._neighbours(wanted)
        ]
        return sorted(set().union(*taken)) if all(taken) else []

    def any_release(self) -> Grammar:
        """Every flag that some release had; where spellings collide, the newest wins."""
        flags = sorted(self.presence, key=lambda flag: self.presence[flag].rindex("x"))
        return Grammar(tuple(flags), self.is_argparse, is_exact=False)

    def releases_with(self, name: str) -> list[Release]:
        marks = [marks for flag, marks in self.presence.items() if name in flag.names]
        return [known for at, known in enumerate(self.releases) if any(mark[at] == "x" for mark in marks)]


@cache
def load_catalogue(path: Path) -> Catalogue:
    stored = json.loads(path.read_bytes())
    presence = {known_flag(entry.split()): marks for entry, marks in stored["flags"].items()}
    return Catalogue(tuple(map(release, stored["releases"])), presence, stored["argparse"], stored["values"])


def known_flag(words: Iterable[str]) -> KnownFlag:
    """From the stored form: the names, then the arity."""
    *names, arity = words
    return KnownFlag(tuple(names), arity)
