"""What is found in a text: servers, the containers around them, and notes for the user."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from kvserve.core.errors import UsageError
from kvserve.core.findings import Severity
from kvserve.core.textfile import read_text
from kvserve.core.units import MIB

MAX_INPUT_BYTES = MIB
MAX_NESTING = 16
_MAX_EXPANDED = 8 * MIB
STEP = 128
"""What one word or line counts for, in characters of expanded text."""


@dataclass(frozen=True)
class Note:
    """A warning says that something was lost or is wrong; an info, how something was kept."""

    severity: Severity
    message: str
    field: str | None = None


def warning(message: str, field: str | None = None) -> Note:
    return Note(Severity.WARNING, message, field)


def info(message: str, field: str | None = None) -> Note:
    return Note(Severity.INFO, message, field)


@dataclass(frozen=True)
class PublishedPort:
    host: str | None
    outside: str
    inside: str


@dataclass(frozen=True)
class Container:
    image: str
    ports: tuple[PublishedPort, ...] | None = None
    """None where the container shares the host's network, or has an address of its own."""
    mounts: Mapping[str, str] = field(default_factory=dict)
    """The path inside -> the path on the host."""
    gpus: str | None = None
    """The devices that it was given, where they are named."""
    filled_in: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """The variables that Compose has already put into each line of its script."""
    inherits: bool = False
    """Its variables with no value come from the user's shell, which by default does not set them."""


@dataclass(frozen=True)
class Place:
    """The surroundings of a command."""

    label: str
    name: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str = ""
    container: Container | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    """Files whose content the text itself gives, by path."""
    notes: tuple[Note, ...] = ()
    supplied: tuple[str, ...] = ()
    """References that the launcher fills in, which are neither gaps nor variables of the engine."""
    depth: int = 0

    def noting(self, *notes: Note) -> "Place":
        return replace(self, notes=(*self.notes, *notes))

    def deeper(self) -> "Place":
        if self.depth >= MAX_NESTING:
            raise UsageError(f"commands are nested more than {MAX_NESTING} deep; paste the innermost one")
        return replace(self, depth=self.depth + 1)


@dataclass(frozen=True)
class Server:
    backend: str
    words: tuple[str, ...]
    """What follows the program."""
    place: Place
    program: str | None = None
    config: tuple[str, ...] | None = None
    """The settings of its config file as flags, once that is read."""


@dataclass
class Reading:
    """One import: where its text comes from, and how far that text may still grow."""

    source: str
    folder: Path
    backend: str | None = None
    """The engine that the user named."""
    _allowance: int = _MAX_EXPANDED
    is_trial: bool = False
    """A script is followed down a branch that it would not take by default."""

    @cached_property
    def trials(self) -> "Reading":
        """All trials share an allowance of their own, so that its end does not end the import."""
        return self if self.is_trial else replace(self, _allowance=2 * _MAX_EXPANDED, is_trial=True)

    @property
    def is_spent(self) -> bool:
        return self._allowance < 0

    def spend(self, characters: int) -> None:
        self._allowance -= characters
        if self.is_spent:
            raise UsageError(f"{self.source} is too large, or grows too large; paste just the server's part")

    def neighbour(self, path: str) -> str | None:
        """A file that the text names, if it is here."""
        located = self.folder / os.path.expanduser(path) if "\0" not in path else None  # noqa: PTH111
        if not (located and os.path.isfile(located)):  # noqa: PTH113 (Path.is_file raises on a long name)
            return None
        text = read_text(located, MAX_INPUT_BYTES)
        self.spend(len(text))
        return text
