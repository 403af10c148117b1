"""Standard streams that are closed, full or not UTF-8."""

import io
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, TextIO

from kvserve.core.errors import UsageError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Result(io.FileIO):
    """Fails once, so that Python's own flush at exit has nothing to complain of."""

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
            if isinstance(error, BrokenPipeError):
                raise
            raise UsageError(f"cannot write to standard output: {error.strerror}") from None


class _Remarks(io.FileIO):
    """A remark that cannot be shown must not cost the result."""

    def write(self, data: "ReadableBuffer", /) -> int:
        with suppress(OSError):
            return super().write(data)
        return memoryview(data).nbytes


def prepare_streams() -> None:
    # Else the next file to be opened would take a closed stream's number, and receive our output.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    if not os.isatty(1):
        # What is redirected is a file for other programs: UTF-8 in any locale, with file names as they are.
        sys.stdout = _text(_Result(1, "w", closefd=False), "surrogateescape", by_line=_is_eager(sys.stdout))
    elif isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if not os.isatty(2):
        sys.stderr = _text(_Remarks(2, "w", closefd=False), "backslashreplace", by_line=True)


def _is_eager(stream: TextIO | None) -> bool:
    """As under PYTHONUNBUFFERED."""
    return isinstance(stream, io.TextIOWrapper) and stream.write_through


def _text(file: io.FileIO, errors: str, *, by_line: bool) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(file), "utf-8", errors, line_buffering=by_line)
