"""GPUs as llama-server lists them. That works for any vendor, and gives Vulkan's and SYCL's own order."""

import re
from collections.abc import Mapping
from dataclasses import replace

from kvserve.core.units import MIB
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.vendors import OTHER, VENDORS

VISIBILITY = ("GGML_VK_VISIBLE_DEVICES", "ONEAPI_DEVICE_SELECTOR", "ZE_AFFINITY_MASK")
"""The engine applies these itself, to numbers that only it knows."""

_DEVICE = re.compile(r"(?m)^ +(([A-Za-z]+)\d*): (.*) \((\d+) MiB, (\d+) MiB free\)\s*$")
_KINDS = ("CUDA", "ROCm", "MTL", "Metal", "SYCL", "Vulkan")
# The list does not say which are integrated, but their names do.
_INTEGRATED = re.compile(r"Apple|Vega \d\b|Radeon\S* (\d{3}M|80\d0S)|(Radeon\S*|Intel.*) Graphics")
_DISCRETE = re.compile(r"Arc\S* (Pro )?[AB]\d|NAVI\d|GFX120\d")


def as_listed(machine: Machine, listing: str, variables: Mapping[str, str]) -> Machine:
    """The machine with the GPUs of `--list-devices`, which ran with these variables."""
    found = [match for match in _DEVICE.finditer(listing) if match[2] in _KINDS]
    chosen = tuple((name, variables[name]) for name in VISIBILITY if name in variables)
    if not found:
        hides = next((f"{name}={value}" for name, value in chosen if value), None)
        return replace(machine, gpu_fault=f"{hides} leaves the engine no GPU") if hides else machine
    # One card can appear under two backends.
    kind = min((match[2] for match in found), key=_KINDS.index)
    listed = [_gpu(match) for match in found if match[2] == kind]
    # The engine takes an integrated GPU only where it has no other.
    gpus = [_with_detected(gpu, listed, machine) for gpu in listed if not gpu.unified] or [
        _with_detected(listed[0], listed, machine)
    ]
    cards = tuple((gpu,) for gpu in listed)
    return replace(machine, gpus=tuple(gpus), cards=cards, choice=None, choices=chosen, gpu_fault=None)


def _gpu(match: re.Match[str]) -> Gpu:
    device, _, name, total, free = match.groups()
    vendor = next((each for each in VENDORS.values() if any(mark in name for mark in each.marks)), OTHER)
    is_integrated = bool(_INTEGRATED.search(name) and not _DISCRETE.search(name))
    sizes = (int(total) * MIB, int(free) * MIB, int(total) * MIB)
    return Gpu(name, vendor.name, None, *sizes, handle=device, unified=is_integrated, device=device)


def _with_detected(gpu: Gpu, listed: list[Gpu], machine: Machine) -> Gpu:
    """Where only one card can be meant, the system adds what the list leaves out."""
    own, detected = (
        [each for each in gpus if (each.vendor, each.unified) == (gpu.vendor, gpu.unified)]
        for gpus in (listed, machine.gpus)
    )
    if len(own) != 1 or len(detected) != 1:
        return gpu
    # Without its budget extension, Vulkan calls all memory free.
    free = min(filter(None, (gpu.free_bytes, None if gpu.unified else detected[0].free_bytes)), default=0)
    return replace(
        detected[0], name=gpu.name, total_bytes=gpu.total_bytes, free_bytes=free, device=gpu.device
    )
