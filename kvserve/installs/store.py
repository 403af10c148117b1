"""The folder of installed engines.

An engine lives in NAME/. It counts as installed only while its record, NAME.json, stands beside it.
While it is being written or removed the record is called NAME.unfinished, and whoever next holds the lock
clears that away.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvserve.core.errors import UsageError
from kvserve.core.releases import Release, release
from kvserve.core.storage import engines_dir, write_atomically

_FORMAT = 1
_WHOLE, _UNFINISHED = ".json", ".unfinished"


@dataclass(frozen=True)
class Install:
    engine: str
    release: Release
    variant: str
    source: str
    executable: str
    """Within its folder."""

    @property
    def folder(self) -> Path:
        return engines_dir() / f"{self.engine}-{self.release}-{self.variant}-{self.source}"

    @property
    def program(self) -> Path:
        return self.folder / self.executable

    def record(self, suffix: str) -> Path:
        return self.folder.with_name(self.folder.name + suffix)


def installed(engine: str | None = None) -> list[Install]:
    """The newest first, and upstream's faster builds before conda-forge's. A record may be damaged."""
    found = []
    with suppress(OSError, UsageError):
        for path in sorted(engines_dir().glob(f"{engine or '*'}-*{_WHOLE}")):
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                noted = json.loads(path.read_bytes())
                names = (noted[key] for key in ("variant", "source", "executable"))
                each = Install(noted["engine"], release(noted["release"]), *names)
                if noted["format"] == _FORMAT and each.record(_WHOLE) == path and each.program.exists():
                    found.append(each)
    return sorted(found, key=lambda each: (each.source == "upstream", each.release), reverse=True)


@contextmanager
def locked(report: Callable[[str], None]) -> Iterator[None]:
    """One process at a time changes the folder."""
    from filelock import FileLock, Timeout

    engines_dir().mkdir(parents=True, exist_ok=True)
    lock = FileLock(engines_dir() / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        report("Waiting for another kvserve that is installing or removing an engine")
        lock.acquire()
    try:
        for record in engines_dir().glob(f"*-*-*{_UNFINISHED}"):
            _clear(record)
        yield
    finally:
        lock.release()


@contextmanager
def being_made(install: Install, packages: list[dict[str, object]]) -> Iterator[None]:
    """It is written in its final place, since libraries and scripts hold that path. Needs the lock."""
    if install.record(_WHOLE).exists():
        remove(install)
    if os.path.lexists(install.folder):
        raise UsageError(f"{install.folder} is in the way, and kvserve did not make it; move it elsewhere")
    record = install.record(_UNFINISHED)
    noted = {"format": _FORMAT, **vars(install), "release": str(install.release), "packages": packages}
    try:
        write_atomically(record, json.dumps(noted, indent=1))
        yield
        record.replace(install.record(_WHOLE))
    finally:
        if record.exists():
            _clear(record)


def remove(install: Install) -> None:
    """Needs the lock."""
    _clear(install.record(_WHOLE).replace(install.record(_UNFINISHED)))


def _clear(record: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(record.with_suffix(""))
    record.unlink()
