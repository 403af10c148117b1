"""`kv_cache.persist`: save the engine's slots at a stop, and load them at the next start.

A file is named KEY-SLOT-CHECKSUM.slot, since the engine checks neither where a file is from nor its contents.
"""

import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from zlib import crc32

from kvserve.backends.contract.monitor import Ask
from kvserve.backends.contract.slots import slot_files_of
from kvserve.core.storage import explain_os_error
from kvserve.core.units import MIB, format_size
from kvserve.runstate.record import Folder
from kvserve.supervise.events import Event
from kvserve.supervise.job import Job

FORMAT_VERSION = 1
_NAME = re.compile(r"([0-9a-f]+)-(\d+)-([0-9a-f]{8})\.slot")
_IN_USE = "in-use"
"""The file that the engine is reading or writing. If either of us dies over it, the next start drops it."""


def folder_of(name: str) -> Path:
    return Folder(name).path / "slots"


def forget(name: str) -> None:
    shutil.rmtree(folder_of(name), ignore_errors=True)


class WarmStart:
    """For one run of an engine, and made just before it starts."""

    def __init__(self, job: Job, environment: Mapping[str, str]) -> None:
        self._engine, self._folder = slot_files_of(job.backend), folder_of(job.name)
        self._limit = job.persist_bytes
        self._settings, self._files = self._engine.origin(job.launch.argv, environment)
        self._marks = _marks(self._files)
        self._key: str | None = None
        self.restored_tokens = 0
        self._make_folder()
        self.arguments = self._engine.arguments(self._folder)

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._folder.chmod(0o700)

    def restore(self, ask: Ask) -> list[Event]:
        return _told(self._restore(ask), "loaded")

    def save(self, ask: Ask, *, is_recurrent: bool) -> list[Event]:
        return _told(self._save(ask, is_recurrent=is_recurrent), "saved")

    def _restore(self, ask: Ask) -> Iterator[Event]:
        build, weights = self._engine.loaded(ask)
        if not (loaded := _marks(weights)) or _marks(self._files) != self._marks:
            yield Event("warning", "The cache is not kept: the model's file was changed or cannot be found.")
            return
        origin = (FORMAT_VERSION, self._settings, self._marks, build, loaded)
        self._key = sha256(ascii(origin).encode()).hexdigest()[:32]
        is_stale, in_use = False, self._folder / _IN_USE
        for path in sorted(self._folder.iterdir()):
            name = _NAME.fullmatch(path.name)
            if not name or name[1] != self._key:
                is_stale |= bool(name)
                path.unlink()
                continue
            path.replace(in_use)
            count = self._engine.restore(ask, int(name[2]), _IN_USE) if _checksum(in_use) == name[3] else None
            if count is None:
                in_use.unlink()
                yield Event("warning", f"The saved cache of slot {name[2]} cannot be used, and was deleted.")
            else:
                in_use.replace(path)
                self.restored_tokens += count
        if is_stale:
            yield Event("cache", "Deleted the saved cache, as the model, engine or settings have changed")
        if self.restored_tokens:
            yield Event("cache", f"Restored {self.restored_tokens:,} cached tokens")

    def _save(self, ask: Ask, *, is_recurrent: bool) -> Iterator[Event]:
        if self._key is None or (slots := self._engine.worth_saving(ask, is_recurrent=is_recurrent)) is None:
            return
        self._make_folder()
        for path in self._folder.iterdir():
            path.unlink()
        tokens, room, in_use = 0, self._limit, self._folder / _IN_USE
        for slot in slots:
            if (count := self._engine.save(ask, slot, _IN_USE)) is None:
                yield Event("warning", f"The engine did not save slot {slot}; its log may say why.")
            elif count and (size := in_use.stat().st_size) > room:
                left_out = f"Slot {slot} was not kept: its {format_size(size)} would pass"
                yield Event("warning", f"{left_out} kv_cache.persist_size.")
            elif count:
                in_use.chmod(0o600)
                in_use.replace(self._folder / f"{self._key}-{slot}-{_checksum(in_use)}.slot")
                tokens, room = tokens + count, room - size
            in_use.unlink(missing_ok=True)
        if tokens:
            yield Event("cache", f"Saved {tokens:,} cached tokens ({format_size(self._limit - room)})")

    def close(self) -> None:
        """Once the engine is gone, drop what it had half written."""
        with suppress(OSError):
            (self._folder / _IN_USE).unlink()


def _told(steps: Iterator[Event], verb: str) -> list[Event]:
    """A fault of the disk costs the warm start, and never the server."""
    events: list[Event] = []
    try:
        events.extend(steps)
    except OSError as error:
        events.append(Event("warning", f"The cache was not {verb}: {explain_os_error(error)}."))
    return events


def _marks(paths: Iterable[Path]) -> list[tuple[int, ...]]:
    """A copy can keep a file's size and time of modification, but not its time of change."""
    marks: list[tuple[int, ...]] = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            marks.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return marks


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(MIB):
            value = crc32(block, value)
    return f"{value:08x}"
