"""Read an engine's output from its first byte to its last. A full pipe would block the engine."""

import os
import re
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from kvserve.core.secrets import Mask

_CHUNK_BYTES = 64 * 1024
_RECENT_BYTES = 256 * 1024
_RECENT_SECONDS = 15
_CATCH_UP_SECONDS = 1
_COLOUR = re.compile(rb"\x1b\[[\d;]*[A-Za-z]")


def lines_of(data: bytes) -> list[str]:
    return _COLOUR.sub(b"", data).decode(errors="replace").splitlines()


class Drain:
    """Passes on whole lines, with secrets masked for `store` and no colour for `read`. Memory stays flat."""

    def __init__(
        self, pipe: int, mask: Mask, store: Callable[[bytes], None], read: Callable[[bytes], None]
    ) -> None:
        self._pipe, self._mask, self._store, self._read = pipe, mask, store, read
        self._poll = select.poll()
        self._poll.register(self._pipe, select.POLLIN)
        self._recent: deque[tuple[float, bytes]] = deque()
        self._recent_bytes = 0
        self._is_waiting = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        pending = b""
        while True:
            self._is_waiting = True
            self._poll.poll()
            self._is_waiting = False
            if not (chunk := os.read(self._pipe, _CHUNK_BYTES)):
                break
            pending += chunk
            end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
            if not end and len(pending) > _CHUNK_BYTES:
                # An endless line is cut, but never through a secret.
                pending = self._mask.data(pending)
                end = max(0, len(pending) - self._mask.longest)
            self._pass_on(pending[:end])
            pending = pending[end:]
        self._pass_on(pending and pending + b"\n")
        os.close(self._pipe)

    def _pass_on(self, data: bytes) -> None:
        if not data:
            return
        masked = self._mask.data(data)
        self._store(masked)
        self._recent.append((time.monotonic(), masked))
        self._recent_bytes += len(masked) + 100
        while self._recent_bytes > _RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popleft()[1]) + 100
        self._read(_COLOUR.sub(b"", data) if b"\x1b" in data else data)

    def catch_up(self) -> None:
        """Wait until what the engine has written so far is passed on."""
        deadline, unread = time.monotonic() + _CATCH_UP_SECONDS, select.poll()
        unread.register(self._pipe, select.POLLIN)
        while self._thread.is_alive() and time.monotonic() < deadline:
            if not unread.poll(0) and self._is_waiting:
                return
            time.sleep(0.005)

    def finish(self) -> None:
        self._thread.join(_CATCH_UP_SECONDS)

    def last_words(self) -> Iterator[str]:
        since = time.monotonic() - _RECENT_SECONDS
        return (line for at, data in self._recent.copy() if at >= since for line in lines_of(data))
