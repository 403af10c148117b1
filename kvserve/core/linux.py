"""What only Linux tells or does about processes. Elsewhere each function does nothing, or has no answer."""

import os
import sys

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Descendants whose parent dies become this process's children, even after a setsid."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_at_parents_death(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def own_children() -> list[int]:
    pids = os.listdir("/proc") if sys.platform == "linux" else []  # noqa: PTH208 (pathlib costs the keeper 2 MiB)
    return [int(pid) for pid in pids if pid.isdecimal() and _status(pid)[1:2] == [str(os.getpid())]]


def start_stamp(pid: int) -> str | None:
    """Tells a process from a later one with its pid. Setting the clock does not change it."""
    status, boot = _status(str(pid)), _read("/proc/sys/kernel/random/boot_id").strip()
    return f"{boot}+{status[19]}" if len(status) > 19 else None


def own_bytes(pid: int) -> int:
    """The RAM that its end would free: what it holds, less the pages of files."""
    pages = _read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def _status(pid: str) -> list[str]:
    """The fields of /proc/PID/stat after the name, which may hold anything."""
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:  # noqa: PTH123
            return file.read()
    except OSError:
        return ""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
