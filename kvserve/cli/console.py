"""What `up` prints while it runs. A closed or stuck terminal must never hold up the supervisor."""

import json
import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime

from kvserve.cli.output import error_text, paint, printable, wrap
from kvserve.core.errors import KvserveError
from kvserve.core.records import record

_STYLES = {"ready": "green", "warning": "yellow", "unhealthy": "yellow", "restarting": "yellow"}
_LEVELS = {"failed": "error", "warning": "warning", "unhealthy": "warning", "restarting": "warning"}
_MOST_WAITING_BYTES = 1024 * 1024
_FLUSH_SECONDS = 2


@record
class Style:
    json_document: bool
    json_log: bool
    engine_output: bool


class Console:
    """The log goes to standard error, and the result to standard output."""

    def __init__(self, style: Style, name: str | None = None) -> None:
        self.style, self.name = style, name
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, daemon=True).start()

    def log(self, event: str, message: str, **fields: object) -> None:
        if self.style.json_log:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"time": now, "level": _LEVELS.get(event, "info"), "name": self.name, "event": event}
            self.write(2, json.dumps({"schema_version": 1, **entry, "message": message, **fields}))
            return
        clock = time.strftime("%H:%M:%S ")
        first, *others = message.splitlines() or [""]
        text = "\n".join([wrap(first, clock), *(wrap(line, " " * len(clock)) for line in others)])
        self.write(2, paint(text, _STYLES[event], sys.stderr) if event in _STYLES else text)

    def engine_output(self, lines: list[str]) -> None:
        for line in lines:
            if self._waiting_bytes > _MOST_WAITING_BYTES // 2:
                return  # the log file has it all, and the rest of the room is for our own events
            if self.style.json_log:
                self.log("output", line)
            else:
                self.write(2, printable(line))

    def fail(self, error: KvserveError) -> None:
        if self.style.json_log:
            self.log("failed", str(error), exit_code=int(error.exit_code))
        else:
            self.write(2, error_text(error))
        self.document({"schema_version": 1, "ok": False, "error": str(error)})

    def document(self, document: object) -> None:
        """With --json, the first call prints; there is only one document."""
        if self.style.json_document:
            self.style = Style(False, self.style.json_log, self.style.engine_output)
            self.write(1, json.dumps(document, indent=2))

    def write(self, descriptor: int, text: str) -> None:
        data = f"{text}\n".encode(errors="replace")
        with self._changed:
            if self._waiting_bytes < _MOST_WAITING_BYTES:
                self._waiting.append((descriptor, data))
                self._waiting_bytes += len(data) + 100
                self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, _FLUSH_SECONDS)

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                descriptor, data = self._waiting[0]
            rest = data
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            with self._changed:
                self._waiting.popleft()
                self._waiting_bytes -= len(data) + 100
                self._changed.notify_all()
