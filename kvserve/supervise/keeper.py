"""The small process between the supervisor and the engine, which outlives a killed supervisor.

It starts the engine, adopts every process that the engine orphans, and kills them all when its line to
the supervisor closes. It exits when it has no descendant left. Every import here costs each server memory.
"""

import marshal
import os
import select
import signal
import time
from contextlib import suppress

from kvserve.core import linux

LINE = 0
"""The socket to the supervisor. It brings the launch, and takes `started`, `failed` and `exited` back."""


def main() -> None:
    supervisor = os.getppid()
    wake_read, wake_write = os.pipe()
    os.set_blocking(wake_write, False)
    signal.set_wakeup_fd(wake_write)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    linux.adopt_orphans()
    linux.signal_at_parents_death(signal.SIGCONT)  # a frozen keeper would never clean up
    try:
        with os.fdopen(LINE, "rb", closefd=False) as line:
            argv, environment, secret_files = marshal.load(line)
    except EOFError:
        return
    engine = _start(argv, environment)
    try:
        # A fork of the supervisor can hold the line open after its death, so look at the parent too.
        while _reap(engine) and os.getppid() == supervisor:
            if LINE in (readable := select.select([LINE, wake_read], [], [], 1)[0]):
                break
            if readable:
                os.read(wake_read, 4096)
    finally:
        _kill_all(engine)
        for path in secret_files:
            with suppress(OSError):
                os.unlink(path)  # noqa: PTH108


def _start(argv: list[str], environment: dict[str, str]) -> int:
    error_read, error_write = os.pipe()
    if (engine := os.fork()) == 0:
        try:
            os.setsid()
            linux.signal_at_parents_death(signal.SIGKILL)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(argv[0], argv, environment)
        except (OSError, ValueError) as error:
            os.write(error_write, str(getattr(error, "strerror", error)).encode())
        finally:
            os._exit(127)
    os.close(error_write)
    reason = os.read(error_read, 1024).decode()
    _tell(f"failed {reason}" if reason else f"started {engine}")
    return engine


def _reap(engine: int) -> bool:
    """Whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == engine:
                _tell(f"exited {os.waitstatus_to_exitcode(ended[1])}")
    except ChildProcessError:
        return False
    return True


def _kill_all(engine: int) -> None:
    with suppress(OSError):
        os.killpg(engine, signal.SIGKILL)
    while _reap(engine):
        for child in linux.own_children():
            with suppress(OSError):
                os.kill(child, signal.SIGKILL)
        time.sleep(0.02)


def _tell(message: str) -> None:
    with suppress(OSError):
        os.write(LINE, f"{message}\n".encode())
