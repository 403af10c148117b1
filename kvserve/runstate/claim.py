"""The exclusive hold on a server's name. The kernel lets go of it when its holder dies."""

import os
import select
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from kvserve.core.errors import UsageError
from kvserve.runstate.record import Folder

_LOOK_MILLISECONDS = 1000


@dataclass(frozen=True)
class Claim:
    """Two open files, so that it can be handed to another process."""

    folder: Folder
    lock: int
    control: int

    @classmethod
    def take(cls, name: str) -> "Claim":
        if sys.platform == "win32":
            raise UsageError("kvserve cannot launch engines on Windows; use WSL, or `kvserve render`")
        folder = Folder(name)
        folder.read()  # refuses the state of a newer kvserve, before any of it is touched
        try:
            with ExitStack() as undo:
                undo.callback(os.close, lock := _open_lock(folder))
                claim = cls(folder, lock, _open_control(folder))
                undo.pop_all()
                return claim
        except BlockingIOError:
            raise UsageError(
                f"a server named {name} is already running; stop it with `kvserve down {name}`, "
                "or give this one another name with --set name=NAME"
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot keep state in {folder.path} ({error.strerror}); "
                "set KVSERVE_STATE_DIR to a folder on a local disk"
            ) from None

    def listen(
        self, stop: Callable[[], None], renewed: Callable[[], None] = lambda: None
    ) -> Callable[[], None]:
        """Call `stop` when `kvserve down` asks. Returns the function that ends the listening.

        If the claim's files are deleted, which would put the server out of reach, they are made anew and
        `renewed` is called.
        """

        def wait() -> None:
            messages = select.poll()
            messages.register(self.control, select.POLLIN)
            while not has_ended.is_set():
                if messages.poll(_LOOK_MILLISECONDS):
                    if b"stop" in os.read(self.control, 4096):
                        stop()
                elif self._renew():
                    renewed()

        has_ended = threading.Event()
        thread = threading.Thread(target=wait, daemon=True)
        thread.start()

        def end() -> None:
            has_ended.set()
            os.write(self.control, b"\n")
            thread.join()

        return end

    def _renew(self) -> bool:
        # While the disk is full, or another server has taken the name, the next look tries again.
        with suppress(OSError):
            if not _is_at(self.lock, self.folder.lock):
                _replace(self.lock, _open_lock(self.folder))
            if not _is_at(self.control, self.folder.control):
                _replace(self.control, _open_control(self.folder))
                return True
        return False

    def release(self) -> None:
        import fcntl

        # Explicitly, since a forked child of a program that uses the API holds these files too.
        with suppress(OSError):
            if _is_at(self.control, self.folder.control):
                self.folder.control.unlink()
        fcntl.flock(self.lock, fcntl.LOCK_UN)
        os.close(self.control)
        os.close(self.lock)


def _open_lock(folder: Folder) -> int:
    import fcntl

    folder.create()
    lock = os.open(folder.lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock


def _open_control(folder: Folder) -> int:
    folder.control.unlink(missing_ok=True)
    os.mkfifo(folder.control, 0o600)
    return os.open(folder.control, os.O_RDWR)


def _is_at(file: int, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file), path.stat())


def _replace(file: int, successor: int) -> None:
    os.dup2(successor, file, inheritable=False)
    os.close(successor)
