"""The memory of the NVIDIA GPUs that a server uses."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from kvserve.core.units import MIB

_SLACK_BYTES = 64 * MIB


class GpuMemory:
    """Every answer is None or False where NVML has none."""

    def __init__(self, handles: Sequence[str]) -> None:
        self._devices: list[Any] = []
        self._before: list[int] | None = None
        if handles:
            import pynvml

            self._nvml = pynvml
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._devices = [pynvml.nvmlDeviceGetHandleByUUID(handle) for handle in handles]

    def mark(self) -> None:
        """Note what is in use before the engine starts."""
        self._before = self.in_use()

    def in_use(self) -> list[int] | None:
        if self._devices:
            with suppress(self._nvml.NVMLError):
                return [int(self._nvml.nvmlDeviceGetMemoryInfo(device).used) for device in self._devices]
        return None

    def taken_by(self, pids: Collection[int]) -> int | None:
        """On the fullest GPU. In a container NVML names other pids, and the growth stands in."""
        return max(self._held_by(pids), default=0) or self._growth()

    def is_held_by(self, pids: Collection[int]) -> bool:
        return any(self._held_by(pids))

    def is_as_before(self) -> bool:
        return (self._growth() or 0) <= _SLACK_BYTES

    def _held_by(self, pids: Collection[int]) -> list[int]:
        held = []
        for device in self._devices:
            with suppress(self._nvml.NVMLError):
                processes = self._nvml.nvmlDeviceGetComputeRunningProcesses(device)
                held.append(sum(each.usedGpuMemory or 0 for each in processes if each.pid in pids))
        return held

    def _growth(self) -> int | None:
        now = self.in_use()
        if now is None or self._before is None:
            return None
        return max(0, *(after - before for after, before in zip(now, self._before, strict=True)))
