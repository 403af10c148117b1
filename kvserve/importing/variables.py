"""Variables, filled in from the text itself and never from this process's environment.

What has no value stays in its word between two NUL characters, which no command line can hold.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvserve.core.errors import UsageError
from kvserve.importing.records import MAX_NESTING, Reading

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
ASSIGNMENT = re.compile(rf"({NAME})(\+?)=(.*)", re.DOTALL)

HOME = {"HOME": "~", "USERPROFILE": "~"}
_PLAIN = re.compile(rf"\$(?:(?i:env):)?({NAME}|[0-9@*#?$!])")
_BRACED = re.compile(rf"({NAME})(?:(:?)([-=?+])(.*))?", re.DOTALL)
_OPENING = re.compile(r"\$[{$A-Za-z_]")
_BRACKETS = {"{": re.compile("[{}]"), "(": re.compile("[()]")}


def unresolved(written: str) -> str:
    return f"\0{shown(written)}\0"


def shown(word: str) -> str:
    return word.replace("\0", "")


def missing_in(word: str) -> list[str]:
    """The references that have no value, as they were written."""
    return word.split("\0")[1::2]


def is_unresolved(word: str) -> bool:
    """Nothing of the word is known."""
    return "\0" in word and not any(word.split("\0")[::2])


def variable_in(word: str) -> str | None:
    """The name, where the word is one variable with no value."""
    match = re.fullmatch(rf"\0\$({NAME})\0", word)
    return match[1] if match else None


def closing_bracket(text: str, opening: int, reading: Reading) -> int | None:
    depth = 0
    for bracket in _BRACKETS[text[opening]].finditer(text, opening):
        depth += 1 if bracket[0] == text[opening] else -1
        if depth == 0:
            return bracket.start()
    reading.spend(10 * (len(text) - opening))  # the search, which each such bracket repeats
    return None


def reference_end(text: str, at: int, reading: Reading) -> int | None:
    """Where the reference ends that begins with the dollar sign at `at`, if it is one."""
    if text[at + 1 : at + 2] in _BRACKETS:
        end = closing_bracket(text, at + 1, reading)
        return end and end + 1
    plain = _PLAIN.match(text, at)
    return plain.end() if plain else None


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise UsageError(f"variables are nested more than {MAX_NESTING} deep; write their values out")


@dataclass
class Variables:
    """Those of a compose file, a unit or a Dockerfile, where $$ is a dollar sign and quotes are text."""

    reading: Reading
    values: dict[str, str] = field(default_factory=dict)

    def expand(self, text: str, depth: int = 0) -> str:
        check_depth(depth)
        parts, at = [], 0
        while (dollar := text.find("$", at)) >= 0:
            end = reference_end(text, dollar, self.reading) if _OPENING.match(text, dollar) else None
            parts += [text[at:dollar], self._reference(text[dollar + 1 : end], depth) if end else "$"]
            self.reading.spend(len(parts[-1]))
            at = end or dollar + 1
        return "".join(parts) + text[at:]

    def _reference(self, written: str, depth: int) -> str:
        if written == "$":
            return written
        match = _BRACED.fullmatch(written[1:-1] if written.startswith("{") else written)
        if not match:
            return unresolved(f"${written[:40]}")
        name, colon, operator, operand = match.groups()
        value = self.values.get(name, HOME.get(name))
        is_set = value is not None and not (colon and not value)
        if operator in (None, "?") or (is_set and operator != "+"):
            return unresolved(f"${name}") if value is None else value
        return "" if operator == "+" and not is_set else self.expand(operand, depth + 1)


def env_file_values(text: str) -> dict[str, str]:
    """NAME=value lines, as Docker and systemd read them."""
    values = {}
    for line in text.splitlines():
        if match := ASSIGNMENT.fullmatch(line.strip().removeprefix("export ")):
            quoted = re.match(r"""(["'])(.*)\1""", match[3])
            values[match[1]] = quoted[2] if quoted else match[3].partition(" #")[0].strip()
    return values


def passed_variable(entry: str, outer: Mapping[str, str]) -> tuple[str, str]:
    """A container's NAME=value, or a bare NAME, which takes the value that it has outside."""
    name, equals, value = entry.partition("=")
    return name, value if equals else outer.get(name, unresolved(f"${name}"))
