"""Know a process again that another has written down. A usual `up` gets by here without loading psutil."""

import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from kvserve.core import linux

if TYPE_CHECKING:
    import psutil


def stamp_of(pid: int) -> str | None:
    """Tells this process from any other that has had, or will have, its pid."""
    if stamp := linux.start_stamp(pid):
        return stamp
    import psutil

    with suppress(psutil.Error):
        return f"{psutil.Process(pid).create_time():.0f}"
    return None


def lives(process: "psutil.Process") -> bool:
    import psutil

    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def signal_recorded(stamps: Iterable[tuple[str | int, str | None]], number: int) -> list["psutil.Process"]:
    """Signal those that are still the same processes, and return them."""
    reached = []
    for pid, stamp in stamps:
        import psutil

        with suppress(psutil.Error):
            process = psutil.Process(int(pid))
            if stamp and stamp_of(process.pid) == stamp:
                process.send_signal(number)
                reached.append(process)
    return reached


def kill_recorded(stamps: Iterable[tuple[str | int, str | None]], patience: float = 5) -> None:
    killed = signal_recorded(stamps, signal.SIGKILL)
    deadline = time.monotonic() + patience
    while any(map(lives, killed)) and time.monotonic() < deadline:
        time.sleep(0.02)
