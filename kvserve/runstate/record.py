"""One folder per named server, and the record in it that its supervisor keeps up to date."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

from kvserve.core.errors import UsageError
from kvserve.core.names import did_you_mean
from kvserve.core.storage import state_dir, write_atomically

FORMAT_VERSION = 1
_NAME = re.compile(r"\w[\w.-]{0,150}")
_UNPUBLISHED = ("alive_url", "stop_timeout", "stamp", "processes")


class State(StrEnum):
    STARTING = "starting"
    READY = "ready"
    UNHEALTHY = "unhealthy"
    RESTARTING = "restarting"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"

    @property
    def is_final(self) -> bool:
        return self in (State.STOPPED, State.FAILED)


@dataclass
class Record:
    name: str
    state: State = State.STARTING
    detail: str | None = None
    """The phase of a start, or the cause of a failure."""
    since: float | None = None
    """When it came into this state, as Unix time."""
    backend: str | None = None
    model: str | None = None
    url: str | None = None
    pid: int | None = None
    engine_pid: int | None = None
    restarts: int = 0
    last_failure: str | None = None
    verified: list[dict[str, Any]] = field(default_factory=list)
    memory: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, float | None] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    alive_url: str | None = None
    stop_timeout: float = 0
    stamp: str | None = None
    """Set where the process at `pid` is kvserve's own, and may be killed."""
    processes: dict[str, str | None] = field(default_factory=dict)
    """The stamp of each engine process, by pid."""

    def as_json(self) -> dict[str, Any]:
        published = {key: value for key, value in asdict(self).items() if key not in _UNPUBLISHED}
        return {"schema_version": FORMAT_VERSION, **published, "log": str(Folder(self.name).log)}


class Folder:
    def __init__(self, name: str) -> None:
        if not _NAME.fullmatch(name):
            raise UsageError(f"{name!r} is no server name; `kvserve status` lists the servers")
        self.name = name
        self.path = state_dir() / "servers" / name
        self.log = self.path / "engine.log"
        self.lock = self.path / "lock"
        self.control = self.path / "control"
        """A named pipe that the supervisor holds open. Unlike a pid, it is never reused by a stranger."""
        self._record = self.path / "state.json"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def has_record(self) -> bool:
        return self._record.exists()

    def write(self, record: Record) -> None:
        self.create()
        write_atomically(self._record, json.dumps({"version": FORMAT_VERSION, **asdict(record)}), 0o600)

    def read(self) -> Record | None:
        """The record, corrected if its supervisor died without a word."""
        was_supervised = self.is_supervised()
        record = self._stored() or (Record(self.name) if was_supervised else None)
        if record and not record.state.is_final and not was_supervised and not self.is_supervised():
            record.state, record.detail = State.FAILED, "kvserve itself was killed, or the machine restarted."
            record.pid = record.engine_pid = record.since = None
            record.metrics = dict.fromkeys(record.metrics)
        return record

    def _stored(self) -> Record | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(self._record.read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise UsageError(
                    f"{self._record} was written by a newer kvserve; use that one, "
                    "or delete the folder once its server has stopped"
                )
            if stored.get("name", self.name) != self.name:
                return None  # a copy of another server's folder, whose processes are not this one's to end
            known = {each.name: stored[each.name] for each in fields(Record) if each.name in stored}
            known.update(name=self.name, state=State(stored["state"]))
            return Record(**known)
        return None

    def is_supervised(self) -> bool:
        return self._send(b"")

    def ask_to_stop(self) -> bool:
        """False if nobody listens."""
        return self._send(b"stop\n")

    def _send(self, message: bytes) -> bool:
        try:
            if not self.control.is_fifo():
                return False
            pipe = os.open(self.control, os.O_WRONLY | getattr(os, "O_NONBLOCK", 0))
        except OSError:
            return False
        with suppress(OSError):
            os.write(pipe, message)
        os.close(pipe)
        return True


def all_records(on_newer: Callable[[UsageError], None] = lambda error: None) -> list[Record]:
    """Stray folders are left out, and so are the servers of a newer kvserve."""
    records = []
    for folder in sorted(Path(state_dir(), "servers").glob("*/")):
        try:
            if _NAME.fullmatch(folder.name) and (record := Folder(folder.name).read()):
                records.append(record)
        except UsageError as error:
            on_newer(error)
    return records


def find_record(name: str | None) -> Record:
    """With no name: the one running server, or else the one that is known."""
    if name is not None and (record := Folder(name).read()):
        return record
    newer: list[UsageError] = []
    records = all_records(newer.append)
    if name is not None:
        hint = did_you_mean(name, (record.name for record in records))
        raise UsageError(f"no server is named {name}{hint}; `kvserve status` lists them")
    running = [record for record in records if not record.state.is_final]
    if newer and not running:
        raise newer[0]
    if len(choice := running or records) == 1:
        return choice[0]
    if not choice:
        raise UsageError("no server has been started; start one with `kvserve up PROFILE`")
    situation = "several servers are running" if running else "no server is running"
    raise UsageError(f"{situation}; name one of {', '.join(record.name for record in choice)}")
