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

_HOME = {"HOME": "~", "USERPROFILE": "~"}
_PLAIN = re.compile(rf"\$(?:(?i:env):)?({NAME}|[0-9@*#?$!])")
_BRACED = re.compile(rf"(?:(?i:env):)?({NAME}|\d+|[@*])(?:\[[@*]\])?(?:(:?)([-=?+])(.*))?", re.DOTALL)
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


def closing_bracket(text: str, opening: int) -> int | None:
    depth = 0
    for bracket in _BRACKETS[text[opening]].finditer(text, opening):
        depth += 1 if bracket[0] == text[opening] else -1
        if depth == 0:
            return bracket.start()
    return None


@dataclass
class Variables:
    reading: Reading
    values: dict[str, str] = field(default_factory=dict)
    arrays: dict[str, list[str]] = field(default_factory=dict)
    is_shell: bool = True
    """False in a compose file, where $$ is a dollar sign and quotes are text."""

    def value(self, name: str) -> str | None:
        found = " ".join(self.arrays[name]) if name in self.arrays else self.values.get(name, _HOME.get(name))
        self.reading.spend(len(found or ""))
        return found

    def value_or_gap(self, name: str) -> str:
        found = self.value(name)
        return unresolved(f"${name}") if found is None else found

    def expand(self, text: str, depth: int = 0) -> str:
        parts, at = [], 0
        while (dollar := text.find("$", at)) >= 0:
            value, end = self.reference(text, dollar, depth)
            parts += [text[at:dollar], value]
            at = end
        return "".join(parts) + text[at:]

    def reference(self, text: str, at: int, depth: int = 0) -> tuple[str, int]:
        """The value of what starts with the dollar sign at `at`, and where it ends."""
        following = text[at + 1 : at + 2]
        if following == "$" and not self.is_shell:
            return "$", at + 2
        if following == "{" or (following == "(" and self.is_shell):
            end = closing_bracket(text, at + 1)
            if end is None:
                self.reading.spend(10 * (len(text) - at))  # the search, which each such bracket repeats
                return "$", at + 1
            inner = text[at + 2 : end]
            return (self._braced(inner, depth) if following == "{" else self.output_of(inner)), end + 1
        plain = _PLAIN.match(text, at)
        if not plain or not (self.is_shell or re.fullmatch(NAME, plain[1])):
            return "$", at + 1
        return self.value_or_gap(plain[1]), plain.end()

    def output_of(self, command: str) -> str:
        """Only the program is kept for messages, since its arguments may hold a secret."""
        program, *arguments = command.split() or [""]
        return (
            self.value_or_gap("PWD")
            if program == "pwd"
            else unresolved(f"$({program}{' ...' * bool(arguments)})")
        )

    def _braced(self, inner: str, depth: int) -> str:
        if depth > MAX_NESTING:
            raise UsageError(f"variables are nested more than {MAX_NESTING} deep; write their values out")
        match = _BRACED.fullmatch(inner)
        if not match:
            return unresolved(f"${{{inner[:40]}}}")
        name, colon, operator, operand = match.groups()
        value = self.value(name)
        is_set = value is not None and not (colon and not value)
        if operator in (None, "?") or (is_set and operator != "+"):
            return unresolved(f"${name}") if value is None else value
        if operator == "+" and not is_set:
            return ""
        if self.is_shell and (quoted := re.fullmatch(r"""(["'])(.*)\1""", operand, re.DOTALL)):
            operand = quoted[2]
        other = self.expand(operand, depth + 1)
        if operator == "=":
            self.values[name] = other
        return other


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
