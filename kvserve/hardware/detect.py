"""The machine that kvserve runs on."""

import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvserve.hardware.catalogue import metal_working_set
from kvserve.hardware.host import host_memory, in_container
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.nvidia import read_nvidia
from kvserve.hardware.visibility import seen_under

_AMD_PCI_VENDOR = "0x1002"
_SMALLEST_DISCRETE_CARD = 3 * 2**30


def local_machine() -> Machine:
    total, free = host_memory()
    host = Machine(is_local=True, ram_bytes=total, free_ram_bytes=free, in_container=in_container())
    if sys.platform == "darwin" and os.uname().machine == "arm64":
        limit = metal_working_set(total)
        return replace(host, gpus=(Gpu("Apple silicon", "apple", None, limit, limit, total, unified=True),))
    machine = read_nvidia(host)
    if not (machine.driver or machine.gpu_fault):
        gpus = amd_gpus()
        machine = replace(host, gpus=gpus, cards=tuple((gpu,) for gpu in gpus))
    return seen_under(machine, os.environ)


def amd_gpus(cards: Path = Path("/sys/class/drm")) -> tuple[Gpu, ...]:
    """Discrete AMD cards. An integrated one's small carve-out says nothing about what it can hold."""
    gpus: list[Gpu] = []
    for device in sorted(cards.glob("renderD*/device")):
        with suppress(OSError, ValueError):
            total = int((device / "mem_info_vram_total").read_text())
            free = total - int((device / "mem_info_vram_used").read_text())
            if (device / "vendor").read_text().strip() == _AMD_PCI_VENDOR and total > _SMALLEST_DISCRETE_CARD:
                gpus.append(Gpu("AMD GPU", "amd", None, total, free, total, handle=str(len(gpus))))
    return tuple(gpus)
