"""Where kvserve keeps things, and how it writes them so that a reader never sees half a file."""

import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

_CACHE_FORMAT = 1


def cache_dir() -> Path:
    return _folder("KVSERVE_CACHE_DIR", "user_cache_path")


def state_dir() -> Path:
    return _folder("KVSERVE_STATE_DIR", "user_state_path")


def _folder(variable: str, default: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    return Path(getattr(platformdirs, default)("kvserve"))


def write_atomically(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        with open(partial, "w", encoding="utf-8", opener=lambda name, how: os.open(name, how, mode)) as file:
            file.write(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fingerprint(paths: Iterable[Path]) -> str:
    """Text that changes when any of the files does."""
    marks = []
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            marks.append(f"{path}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}")
    return "|".join(marks)


def _entry(kind: str, key: str) -> Path:
    return cache_dir() / kind / f"{crc32(os.fsencode(key)):08x}.json"


def recall(kind: str, key: str, stamp: str = "") -> Any:
    """What `remember` stored under this key and stamp, or None. A damaged entry is a miss."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        entry = json.loads(_entry(kind, key).read_bytes())
        if entry["for"] == [_CACHE_FORMAT, key, stamp]:
            return entry["value"]
    return None


def remember(kind: str, key: str, value: object, stamp: str = "") -> None:
    # A read-only or full disk costs time, not the answer.
    with suppress(OSError):
        write_atomically(_entry(kind, key), json.dumps({"for": [_CACHE_FORMAT, key, stamp], "value": value}))
