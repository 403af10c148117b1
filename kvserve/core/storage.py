"""Where kvserve keeps things, and how it writes them so that a reader never sees half a file."""

import errno
import json
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from kvserve.core.errors import UsageError

_CACHE_FORMAT = 1


def cache_dir() -> Path:
    return _folder("KVSERVE_CACHE_DIR", "cache")


def state_dir() -> Path:
    return _folder("KVSERVE_STATE_DIR", "state")


def engines_dir() -> Path:
    return _folder("KVSERVE_ENGINES_DIR", "data", "engines")


def _folder(variable: str, kind: str, inner: str = "") -> Path:
    if chosen := os.environ.get(variable):
        try:
            return Path(chosen).expanduser().absolute()
        except (RuntimeError, OSError):
            raise UsageError(f"{variable}={chosen} starts from a missing folder; give a full path") from None
    import platformdirs

    with suppress(RuntimeError, KeyError, OSError):
        usual = Path(getattr(platformdirs, f"user_{kind}_path")("kvserve"), inner)
        if usual.is_absolute() and (usual.exists() or _can_be_made(usual)):
            return usual
    return _stand_in_for_home(variable) / kind / inner


def _can_be_made(folder: Path) -> bool:
    return os.access(next(parent for parent in folder.parents if parent.exists()), os.W_OK)


def _stand_in_for_home(variable: str) -> Path:
    """A container's user often has no home, or one that cannot be written."""
    folder = Path("/", os.environ.get("TMPDIR") or "tmp", f"kvserve-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
    with suppress(OSError):
        # Anyone could have made it, and its state says which processes `down` kills.
        if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
            raise UsageError(
                f"there is no home folder to write to, and {folder} is not private; set {variable}"
            )
    return folder


def working_folder() -> Path:
    """Where relative paths start. Once it is deleted, only what needs such a path should fail."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path("/proc/self/cwd").resolve()  # its old name, followed by "(deleted)"


def explain_os_error(error: OSError) -> str:
    """The cause, and the fix where it is plain."""
    if isinstance(error, FileNotFoundError) and not working_folder().exists():
        return "the working folder was deleted; change to one that exists"
    cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return f"{cause}; make room, or point KVSERVE_CACHE_DIR and KVSERVE_STATE_DIR at another disk"
    return cause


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


def _label(key: str, stamp: str) -> list[object]:
    """A key may be a command or an address with a secret in it, so only its digest is stored."""
    from hashlib import sha256

    return [_CACHE_FORMAT, sha256(os.fsencode(key)).hexdigest(), stamp]


def recall(kind: str, key: str, stamp: str = "") -> Any:
    """What `remember` stored under this key and stamp, or None. A damaged entry is a miss."""
    with suppress(OSError, UsageError, ValueError, KeyError, TypeError):
        entry = json.loads(_entry(kind, key).read_bytes())
        if entry["for"] == _label(key, stamp):
            return entry["value"]
    return None


def remember(kind: str, key: str, value: object, stamp: str = "") -> None:
    # A read-only or full disk costs time, not the answer.
    with suppress(OSError, UsageError):
        write_atomically(_entry(kind, key), json.dumps({"for": _label(key, stamp), "value": value}))
