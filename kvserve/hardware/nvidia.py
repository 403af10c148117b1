"""NVIDIA GPUs through NVML, as CUDA will number them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvserve.hardware.machine import Gpu, Holder, Machine


def read_nvidia(host: Machine) -> Machine:
    """`host` with its NVIDIA GPUs. No driver is an ordinary case, and gives none."""
    if not _driver_library_loads():
        return host
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        absent = (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return host if error.value in absent else replace(host, gpu_fault=f"NVML: {error}")
    try:
        cards = [_card(nvml, index, host) for index in range(nvml.nvmlDeviceGetCount())]
        gpus = visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
        cuda = _optional(nvml, nvml.nvmlSystemGetCudaDriverVersion)
        return replace(
            host,
            gpus=gpus,
            driver=_optional(nvml, nvml.nvmlSystemGetDriverVersion),
            cuda=cuda and (cuda // 1000, cuda % 1000 // 10),
            gpu_fault="CUDA_VISIBLE_DEVICES hides every GPU" if any(cards) and not gpus else None,
        )
    except nvml.NVMLError as error:
        return replace(host, gpu_fault=f"NVML: {error}")
    finally:
        _optional(nvml, nvml.nvmlShutdown)


def visible(cards: Sequence[Sequence[Gpu]], variable: str | None) -> tuple[Gpu, ...]:
    """Apply CUDA_VISIBLE_DEVICES to cards, each one GPU or its MIG parts. CUDA stops at a bad entry."""
    everything = tuple(gpu for card in cards for gpu in card)
    if variable is None:
        return everything
    chosen: list[Gpu] = []
    for entry in map(str.strip, variable.split(",")):
        if entry.isdecimal():
            matches = list(cards[int(entry)][:1]) if int(entry) < len(cards) else []
        else:
            matches = [gpu for gpu in everything if len(entry) > 4 and gpu.handle.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return ()
        chosen += matches
    return tuple(chosen)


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
    try:
        return query(*arguments)
    except nvml.NVMLError:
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
        name=nvml.nvmlDeviceGetName(handle),
        vendor="nvidia",
        capability=(capability[0], capability[1]) if capability else None,
        total_bytes=None,
        free_bytes=None,
        handle=nvml.nvmlDeviceGetUUID(handle),
        holders=tuple(processes.values()),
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
    command = _optional(nvml, nvml.nvmlSystemGetProcessName, pid)
    return Path(command.split(" -")[0]).name if command else "unknown"
