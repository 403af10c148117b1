"""The tests of `[`, `[[` and `case`: their result, or a guess where only a run could tell."""

import operator
import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from kvserve.importing.expansion import Scope
from kvserve.importing.lexer import Part, Word
from kvserve.importing.variables import is_unresolved, unresolved

VARIABLES_FILE = re.compile(r"(^|[./])env(\.\w+)?$")

_ORDERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_ORDERS)
_MOST_REPEATS = 4
_USUAL = {unresolved(f"$(uname{more})"): "Linux" for more in ("", " ...")} | {
    unresolved("$OSTYPE"): "linux-gnu"
}


class Truth(NamedTuple):
    holds: bool
    is_sure: bool = True

    def __invert__(self) -> "Truth":
        return Truth(not self.holds, self.is_sure)

    def __or__(self, other: "Truth") -> "Truth":
        return (
            YES if YES in (self, other) else Truth(self.holds or other.holds, self.is_sure and other.is_sure)
        )


YES, NO, LIKELY, UNLIKELY = Truth(True), Truth(False), Truth(True, False), Truth(False, False)


def matches(text: str, pattern: str) -> Truth:
    is_sure = pattern == "*" or not ("\0" in text + pattern or "[:" in pattern)
    return Truth(fnmatchcase(_USUAL.get(text, text), pattern.replace("[^", "[!")), is_sure)


class Test:
    """The system is taken to be Linux, files to be there, and commands to have printed something."""

    def __init__(self, words: list[Word], scope: Scope) -> None:
        self._scope, self._is_extended = scope, words[0].text == "[["
        words = words[1 : -1 if words[-1].text in ("]", "]]") else None]
        if not self._is_extended:
            words = [Word([Part(text, True)]) for word in words for text in scope.fields(word, in_test=True)]
        self._left = words[::-1]

    def result(self) -> Truth:
        truth = self._either()
        return Truth(False, not self._is_extended) if self._left else truth  # `[` fails on stray words

    def _take(self, *texts: str) -> str | None:
        return self._left.pop().text if self._left and self._left[-1].text in texts else None

    def _operand(self) -> str:
        return self._scope.by_default(self._scope.text(self._left.pop())) if self._left else ""

    def _either(self) -> Truth:
        truth = self._both()
        while self._take("||", "-o"):
            truth |= self._both()
        return truth

    def _both(self) -> Truth:
        truth = self._single()
        while self._take("&&", "-a"):
            truth = ~(~truth | ~self._single())
        return truth

    def _single(self) -> Truth:
        if len(self._left) > 2 and self._left[-2].text in _COMPARISONS:
            return self._compared(self._operand(), self._left.pop().text)
        if self._take("!"):
            return ~self._single()
        if self._take("("):
            truth = self._either()
            self._take(")")
            return truth
        has_option = len(self._left) > 1 and re.fullmatch("-[a-zA-Z]", self._left[-1].text)
        option = self._left.pop().text if has_option else "-n"
        value = self._operand()
        if option == "-v":
            value = self._scope.by_default(self._scope.value(value))
        filled = LIKELY if is_unresolved(value) else Truth(bool(value))
        if option in ("-n", "-v", "-z") or not value:
            return ~filled if option == "-z" else filled
        if option in ("-L", "-h"):
            return Truth(os.path.islink(value)) if value == self._scope.value("0") else UNLIKELY  # noqa: PTH114
        is_variables = VARIABLES_FILE.search(value)
        if (is_variables or value.endswith((".sh", ".conf"))) and self._scope.file_text(value) is not None:
            return Truth(option != "-d")
        return UNLIKELY if is_variables or option == "-t" else LIKELY

    def _compared(self, left: str, sign: str) -> Truth:
        if sign == "=~":
            return _found(self._scope.pattern(self._left.pop().parts, re.escape), left)
        if sign in ("=", "==", "!="):
            pattern = self._scope.pattern(self._left.pop().parts)
            is_same = NO if not pattern and left and not is_unresolved(left) else matches(left, pattern)
            return ~is_same if sign == "!=" else is_same
        sides = (left, self._operand())
        if sign not in _ORDERS:
            return UNLIKELY
        # An unknown exit status is taken as 0, and an unknown count, such as that of the GPUs, as 1.
        guessed = ["0" if "$?" in side else "1" if "\0" in side else side for side in sides]
        if self._is_extended:
            guessed = [str(self._scope.number(side)) for side in guessed]
        are_numbers = all(re.fullmatch(r" *-?[0-9]{1,18} *", side) for side in guessed)
        return Truth(are_numbers and _ORDERS[sign](*map(int, guessed)), "\0" not in "".join(sides))


def _found(pattern: str, text: str) -> Truth:
    """Only a pattern that cannot take long is tried."""
    is_quick = len(text) < 100 and len(re.findall("[*+?{]", pattern)) <= _MOST_REPEATS and len(pattern) < 200
    if is_quick and not re.search(r"\)[*+{]|\[\[|([-&~|])\1|\0", pattern) and "\0" not in text:
        with suppress(re.error, OverflowError):
            return Truth(bool(re.search(pattern, text)))
    return UNLIKELY
