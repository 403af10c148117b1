"""Watch an engine's processes while they are measured: their most memory, and who else takes the CPU."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

from kvserve.compare.hosting import Host
from kvserve.compare.results import Outcome

_INTERVAL = 0.5
_BUSY_SHARE = 0.2
BUSY = (
    f"Other programs took over {_BUSY_SHARE:.0%} of the CPU during the timings, which are not to be trusted. "
    "Memory and quality are not affected."
)


@contextmanager
def watching_memory(host: Host, into: Outcome) -> Iterator[None]:
    done = threading.Event()
    on_gpu = bool(host.server.plan.decision.request.gpus)

    def sample() -> None:
        tree = _tree(host.server.engine_pid)
        used = host.gpu_memory.taken_by({process.pid for process in tree}) if on_gpu else _rss(tree)
        if used and used > (into.peak_memory_bytes or 0):
            into.peak_memory_bytes, into.peak_memory_kind = used, "gpu" if on_gpu else "rss"

    def watch() -> None:
        while not done.wait(_INTERVAL):
            sample()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
        sample()
    finally:
        done.set()
        watcher.join()
    if into.peak_memory_bytes is None:
        into.unavailable["peak_memory_bytes"] = "NVML gives no figure for this GPU"


@contextmanager
def watching_cpu(engine_pid: int | None, into: Outcome) -> Iterator[None]:
    whole_before, others_before = _cpu_seconds(engine_pid)
    yield
    whole, others = _cpu_seconds(engine_pid)
    if others - others_before > _BUSY_SHARE * (whole - whole_before) > 0:
        into.notes.append(BUSY)


def _cpu_seconds(engine_pid: int | None) -> tuple[float, float]:
    """Those of all cores so far, and those that neither the engine nor its client took."""
    times, own = psutil.cpu_times(), 0.0
    for process in {psutil.Process(), *_tree(engine_pid)}:
        with suppress(psutil.Error):
            own += sum(process.cpu_times()[:2])
    busy = times.user + times.system + getattr(times, "nice", 0)
    return busy + times.idle, busy - own


def _tree(pid: int | None) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid) if pid else None
        return [root, *root.children(recursive=True)] if root else []
    except psutil.Error:
        return []


def _rss(tree: Sequence[psutil.Process]) -> int:
    total = 0
    for process in tree:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
