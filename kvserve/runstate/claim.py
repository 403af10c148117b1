"""The exclusive hold on a server's name. The kernel lets go of it when its holder dies."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from kvserve.core.errors import UsageError
from kvserve.runstate.record import Folder


@dataclass(frozen=True)
class Claim:
    """Two open files, so that it can be handed to another process."""

    name: str
    lock: int
    control: int

    @classmethod
    def take(cls, name: str) -> "Claim":
        if sys.platform == "win32":
            raise UsageError("kvserve cannot launch engines on Windows; use WSL, or `kvserve render`")
        import fcntl

        folder, lock = Folder(name), None
        try:
            folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(folder.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            folder.control.unlink(missing_ok=True)
            os.mkfifo(folder.control, 0o600)
            return cls(name, lock, os.open(folder.control, os.O_RDWR))
        except OSError as error:
            if lock is not None:
                os.close(lock)
            if isinstance(error, BlockingIOError):
                raise UsageError(
                    f"a server named {name} is already running; stop it with `kvserve down {name}`, "
                    "or give this one another name with --set name=NAME"
                ) from None
            raise UsageError(
                f"cannot keep state in {folder.path} ({error.strerror}); "
                "set KVSERVE_STATE_DIR to a folder on a local disk"
            ) from None

    def listen(self, stop: Callable[[], None]) -> Callable[[], None]:
        """Call `stop` when `kvserve down` asks. Returns the function that ends the listening."""

        def wait() -> None:
            while b"\0" not in (message := os.read(self.control, 4096)):
                if b"stop" in message:
                    stop()

        thread = threading.Thread(target=wait, daemon=True)
        thread.start()

        def end() -> None:
            os.write(self.control, b"\0")
            thread.join()

        return end

    def release(self) -> None:
        import fcntl

        # Explicitly, since a forked child of a program that uses the API holds these files too.
        with suppress(OSError):
            Folder(self.name).control.unlink()
        fcntl.flock(self.lock, fcntl.LOCK_UN)
        os.close(self.control)
        os.close(self.lock)
