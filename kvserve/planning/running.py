"""One server runs under each name, so a profile is judged on the memory that its running server leaves."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace

from kvserve.core import linux
from kvserve.core.errors import UsageError
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.hardware.machine import Gpu, Holder, Machine

RUNNING = Rule(
    "server-running",
    Severity.INFO,
    "A server of this name is running",
    "It must stop before the profile can start again, so its RAM and GPU memory count as free. GPU memory "
    "still counts as taken where the driver does not say which process holds it: in most containers, under "
    "WSL, and on GPUs other than NVIDIA's.",
)


def as_if_stopped(machine: Machine, names: Collection[str], *, estimate_bytes: int = 0) -> Machine:
    """Where the driver does not say what these servers hold, each GPU gets `estimate_bytes` back."""
    running = {name: own for name in names if machine.is_local and (own := _engine_pids(name))}
    if not running:
        return machine
    pids = {pid for each in running.values() for pid in each}
    is_told = any(_own(gpu, pids) for gpu in machine.gpus)
    return replace(
        machine.with_each_gpu(lambda gpu: _freed(gpu, pids, 0 if is_told else estimate_bytes)),
        free_ram_bytes=_raised(machine.free_ram_bytes, sum(map(linux.own_bytes, pids)), machine.ram_bytes),
        stopped=tuple(running),
    )


def review_running(machine: Machine, name: str) -> Iterator[Finding]:
    if name in machine.stopped:
        yield RUNNING.found(f"{name} is running. This answer is for a start after `kvserve down {name}`.")


def _engine_pids(name: str) -> list[int]:
    from kvserve.runstate.record import Folder

    with suppress(UsageError):
        record = Folder(name).read()
        stamps = record.processes.items() if record and not record.state.is_final else ()
        return [int(pid) for pid, stamp in stamps if stamp and stamp == linux.start_stamp(int(pid))]
    return []


def _own(gpu: Gpu, pids: Collection[int]) -> list[Holder]:
    return [holder for holder in gpu.holders if holder.pid in pids and holder.used_bytes]


def _freed(gpu: Gpu, pids: Collection[int], estimate_bytes: int) -> Gpu:
    own = _own(gpu, pids)
    size = sum(holder.used_bytes or 0 for holder in own) or estimate_bytes
    return replace(
        gpu,
        holders=tuple(holder for holder in gpu.holders if holder not in own),
        free_bytes=_raised(gpu.free_bytes, size, gpu.total_bytes),
    )


def _raised(free: int | None, more: int, total: int | None) -> int | None:
    return free if free is None or total is None else min(free + more, total)
