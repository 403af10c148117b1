"""NVIDIA GPUs through NVML."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kvserve.hardware.machine import Gpu, Holder, Machine
from kvserve.hardware.vendor import Accelerator, Containers, DockerRequest, Vendor

CHOOSER = "CUDA_VISIBLE_DEVICES"
ORDER, BUS_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
"""CUDA numbers the GPUs as nvidia-smi does only when it is told to. By default it puts the fastest first."""


def arch_of(capability: Sequence[int] | None) -> str | None:
    return "sm{}{}".format(*capability) if capability else None


def _detect(host: Machine) -> Machine:
    """`host` with all its NVIDIA GPUs. No driver is an ordinary case, and gives none."""
    if not _driver_library_loads():
        return host
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        absent = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return host if error.value in absent else replace(host, gpu_fault=f"NVML: {error}")
    try:
        cards = _numbered([_card(nvml, index, host) for index in range(nvml.nvmlDeviceGetCount())])
        cuda = _optional(nvml, nvml.nvmlSystemGetCudaDriverVersion)
        return replace(
            host,
            cards=cards,
            gpus=tuple(gpu for card in cards for gpu in card),
            driver=_optional(nvml, nvml.nvmlSystemGetDriverVersion),
            cuda=cuda and (cuda // 1000, cuda % 1000 // 10),
        )
    except nvml.NVMLError as error:
        return replace(host, gpu_fault=f"NVML: {error}")
    finally:
        _optional(nvml, nvml.nvmlShutdown)


def _numbered(cards: Sequence[Sequence[Gpu]]) -> tuple[tuple[Gpu, ...], ...]:
    """CUDA passes over a card that it may not use, and over whole cards where MIG is on; NVML does not."""
    has_mig = any(gpu.mig for card in cards for gpu in card)
    return tuple(
        (replace(card[0], index=index), *card[1:])
        if all(cards[:index]) and (len(cards) == 1 or not has_mig)
        else tuple(card)
        for index, card in enumerate(cards)
        if card
    )


def _driver_library_loads() -> bool:
    """Spares a host with no driver the import of pynvml."""
    if os.name == "nt":
        return True
    import ctypes

    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _optional(nvml: Any, query: Callable[..., Any], *arguments: object) -> Any:
    """Under WSL2, NVML gives names that are not UTF-8, which pynvml fails to decode."""
    try:
        return query(*arguments)
    except (nvml.NVMLError, UnicodeDecodeError):
        return None


def _card(nvml: Any, index: int, host: Machine) -> list[Gpu]:
    handle = _optional(nvml, nvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return []
    capability = _optional(nvml, nvml.nvmlDeviceGetCudaComputeCapability, handle)
    mig_mode = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if not (mig_mode and mig_mode[0]):
        return [_gpu(nvml, handle, capability, host)]
    slots = range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    parts = (_optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
    return [replace(_gpu(nvml, part, capability, host), mig=True) for part in parts if part is not None]


def _gpu(nvml: Any, handle: object, capability: Sequence[int] | None, host: Machine) -> Gpu:
    processes = {
        process.pid: Holder(process.pid, _process_name(nvml, process.pid), process.usedGpuMemory)
        for query in (nvml.nvmlDeviceGetComputeRunningProcesses, nvml.nvmlDeviceGetGraphicsRunningProcesses)
        for process in _optional(nvml, query, handle) or ()
    }
    gpu = Gpu(
        name=_optional(nvml, nvml.nvmlDeviceGetName, handle) or "NVIDIA GPU",
        vendor=NVIDIA.name,
        capability=(capability[0], capability[1]) if capability else None,
        total_bytes=None,
        free_bytes=None,
        handle=nvml.nvmlDeviceGetUUID(handle),
        holders=tuple(processes.values()),
        arch=arch_of(capability),
    )
    # Only the second version of the query tells what the driver keeps for itself.
    memory = _optional(nvml, nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2)
    try:
        memory = memory or nvml.nvmlDeviceGetMemoryInfo(handle)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
            return gpu
        ram = host.ram_bytes
        return replace(gpu, total_bytes=ram, free_bytes=host.free_ram_bytes, nominal_bytes=ram, unified=True)
    total = memory.total - getattr(memory, "reserved", 0)
    return replace(gpu, total_bytes=total, free_bytes=min(memory.free, total), nominal_bytes=memory.total)


def _process_name(nvml: Any, pid: int) -> str:
    if command := _optional(nvml, nvml.nvmlSystemGetProcessName, pid):
        return Path(command.split(" -")[0]).name
    import psutil

    try:
        return os.fsencode(psutil.Process(pid).name()).decode(errors="replace")
    except (psutil.Error, OverflowError):
        return "unknown"


@dataclass
class _Meter:
    uuid: str

    def __getstate__(self) -> dict[str, str]:
        """The device's handle is of no use to another program."""
        return {"uuid": self.uuid}

    def in_use(self) -> int | None:
        memory = self._ask("nvmlDeviceGetMemoryInfo")
        return None if memory is None else int(memory.used)

    def held_by(self, pids: Collection[int]) -> int:
        processes = self._ask("nvmlDeviceGetComputeRunningProcesses") or ()
        return sum(each.usedGpuMemory or 0 for each in processes if each.pid in pids)

    def _ask(self, query: str) -> Any:
        import pynvml as nvml

        return None if self._device is None else _optional(nvml, getattr(nvml, query), self._device)

    @cached_property
    def _device(self) -> Any:
        import pynvml as nvml

        _optional(nvml, nvml.nvmlInit)
        return _optional(nvml, nvml.nvmlDeviceGetHandleByUUID, self.uuid)


def _docker_request(count: int, ids: Sequence[str]) -> DockerRequest:
    which = {"device_ids": list(ids)} if ids else {"count": count}
    devices = [{"driver": "nvidia", **which, "capabilities": ["gpu"]}]
    return DockerRequest(
        options=[["--gpus", f'"device={",".join(ids)}"' if ids else str(count)]],
        compose={"deploy": {"resources": {"reservations": {"devices": devices}}}},
    )


NVIDIA: Vendor = Vendor(
    name="nvidia",
    title="NVIDIA",
    marks=("NVIDIA", "GeForce", "Tesla", "Quadro"),
    accelerators=(Accelerator.CUDA, Accelerator.VULKAN),
    detect=_detect,
    chooser=CHOOSER,
    numbering={ORDER: BUS_ORDER},
    meter=lambda gpu: _Meter(gpu.handle),
    containers=Containers("nvidia.com/gpu", _docker_request),
    has_rules=True,
)
