"""A server's log: written within a size cap, and read back across its rotations."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from kvserve.core.units import MIB

FILE_BYTES = 10 * MIB
OLDER_FILES = 2
_FOLLOW_SECONDS = 0.2


def _generations(path: Path) -> list[Path]:
    """Oldest first."""
    return [*(path.with_name(f"{path.name}.{age}") for age in range(OLDER_FILES, 0, -1)), path]


class LogFile:
    """Never raises: a full disk costs log lines, not the server."""

    def __init__(self, path: Path, on_trouble: Callable[[str], None]) -> None:
        self._path, self._on_trouble = path, on_trouble
        self._lock = threading.Lock()
        self._file: int | None = None
        self._size = 0
        self._has_complained = False

    def write(self, data: bytes) -> None:
        try:
            with self._lock:
                self._append(data)
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                self._on_trouble(f"Cannot write {self._path} ({error.strerror}); log lines are being lost.")

    def _append(self, data: bytes) -> None:
        if self._file is not None and self._size + len(data) > FILE_BYTES:
            self._close()
            names = _generations(self._path)
            for older, newer in zip(names, names[1:], strict=False):  # noqa: RUF007
                with suppress(FileNotFoundError):
                    newer.replace(older)
        if self._file is None:
            self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            self._size = os.fstat(self._file).st_size
        while data:
            written = os.write(self._file, data)
            self._size += written
            data = data[written:]

    def _close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._close()


def read_lines(path: Path, last: int | None, follow_while: Callable[[], bool]) -> Iterator[bytes]:
    """The log's lines, or its `last` ones; then those that are added."""
    files = [file for file in map(_opened, _generations(path)) if file]
    try:
        lines = (line for file in files for line in file)
        yield from lines if last is None else deque(lines, maxlen=last)
        while True:
            goes_on = follow_while()
            newest = _opened(path)
            if files:
                yield from files[-1]
            if newest and not (files and os.path.sameopenfile(newest.fileno(), files[-1].fileno())):
                if files:
                    files.pop().close()
                files.append(newest)
                yield from newest
            elif newest:
                newest.close()
            if not goes_on:
                return
            time.sleep(_FOLLOW_SECONDS)
    finally:
        for file in files:
            file.close()


def _opened(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb")
    except OSError:
        return None
