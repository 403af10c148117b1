"""Search an engine's output for many patterns at once, so that only a few lines need a closer look."""

import re
from collections.abc import Sequence
from functools import cache


class Sieve:
    """RE2 makes one pass for all patterns, where `re` makes one for each.

    It may let through a line that `re` would not match, but holds back none that it would.
    """

    def __init__(self, patterns: Sequence[str]) -> None:
        import re2  # `up` loads this module before it starts the engine

        options = re2.Options()
        options.encoding = options.Encoding.LATIN1  # a log can hold any bytes
        options.never_capture = True
        loose = [_loosened(pattern).encode() for pattern in patterns]
        rest_of_line = b"(?:%b).*" % b"|".join(loose)
        # Each match costs as much as a kilobyte of searching, so neighbouring lines make one.
        self._any = re2.compile(b"%b(?:\n.*%b)*" % (rest_of_line, rest_of_line), options)
        self._each = re2.Set.SearchSet(options)
        for pattern in loose:
            self._each.Add(pattern)
        self._each.Compile()

    def lines(self, data: bytes) -> list[str]:
        """Those with a match."""
        spans = [match.span() for match in self._any.finditer(data)]
        found = [data[data.rfind(b"\n", 0, start) + 1 : end] for start, end in spans]
        return b"\n".join(found).decode(errors="replace").splitlines()

    def matching(self, line: str) -> tuple[int, ...]:
        """The numbers of the patterns that the line may match, in any order."""
        return tuple(self._each.Match(line.encode("utf-8", "replace")) or ())


def _loosened(pattern: str) -> str:
    if re.search(r"[$^]|\\[AZ]", re.sub(r"\\[^AZ]|\[\^", "", pattern)):
        raise ValueError(f"{pattern} is anchored, but lines are searched together and with their prefixes")
    # A limit on characters is none on bytes, and counting would multiply RE2's states.
    return re.sub(r"\{0,\d+\}", "*", pattern)


@cache
def sieve_for(*patterns: str) -> Sieve:
    return Sieve(patterns)
