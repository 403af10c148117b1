"""AMD GPUs, from the kernel's files: KFD's topology, and DRM's memory counters."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kvserve.core.records import record
from kvserve.core.units import GIB
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.vendor import Accelerator, Containers, Vendor, by_device_files

_CHOOSER = "HIP_VISIBLE_DEVICES"
_PCI_VENDOR = 0x1002
_MI300A = 0x74A0
_LARGE_APUS = ("gfx1150", "gfx1151")
_SMALL_APUS = ("gfx902", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx1152")
_SMALLEST_CARD = 3 * GIB
_NAMES = {
    0x740F: "Instinct MI210",
    _MI300A: "Instinct MI300A",
    0x74A1: "Instinct MI300X",
    0x74B5: "Instinct MI300X",
    0x74A2: "Instinct MI308X",
    0x74A5: "Instinct MI325X",
    0x74B9: "Instinct MI325X",
    0x744C: "Radeon RX 7900",
    0x7550: "Radeon RX 9070",
    0x7551: "Radeon AI PRO R9700",
    0x1586: "Strix Halo",
}


class _Node(NamedTuple):
    device: Path
    """Its folder under DRM. Partitions after a card's first have no counters there."""
    pci_id: int | None
    arch: str | None = None
    unique_id: int = 0
    bank_bytes: int | None = None


def detect_amd(host: Machine, classes: Path = Path("/sys/class")) -> Machine:
    nodes = list(_kfd_nodes(classes)) or list(_drm_nodes(classes))
    every = [_gpu(node, number, nodes, host) for number, node in enumerate(nodes)]
    # The graphics of a desktop CPU keep their number, and are used only where a variable names them.
    discrete = [gpu for gpu in every if not gpu.unified]
    large = [gpu for gpu, node in zip(every, nodes, strict=True) if node.arch not in _SMALL_APUS]
    return replace(host, gpus=tuple(discrete or large), cards=tuple((gpu,) for gpu in every))


def arch_under(variables: Mapping[str, str], arch: str | None) -> str | None:
    """The target that engines see, which a variable can make another than the card's own."""
    named = re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", variables.get("HSA_OVERRIDE_GFX_VERSION", ""))
    return _gfx_name(*map(int, named.groups())) if named else arch


def _gfx_name(major: int, minor: int, step: int) -> str:
    return f"gfx{major}{minor:x}{step:x}"


def _kfd_nodes(classes: Path) -> Iterator[_Node]:
    """In ROCm's order. A container cannot read the nodes that it was not given."""
    folders = classes.glob("kfd/kfd/topology/nodes/[0-9]*")
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        figures = _properties(folder)
        if figures.get("simd_count"):
            version = figures.get("gfx_target_version")
            yield _Node(
                classes / f"drm/renderD{figures.get('drm_render_minor', 128)}/device",
                figures.get("device_id"),
                _gfx_name(version // 10000, version // 100 % 100, version % 100) if version else None,
                figures.get("unique_id", 0),
                _properties(folder / "mem_banks/0").get("size_in_bytes"),
            )


def _drm_nodes(classes: Path) -> Iterator[_Node]:
    """A kernel without KFD has no ROCm, but Vulkan runs."""
    for device in sorted(classes.glob("drm/renderD*/device")):
        if _number(device / "vendor") == _PCI_VENDOR and _number(device / "mem_info_vram_total"):
            yield _Node(device, _number(device / "device"))


def _properties(folder: Path) -> dict[str, int]:
    with suppress(OSError, ValueError):
        lines = (folder / "properties").read_text().splitlines()
        return {name: int(value) for name, value in map(str.split, lines)}
    return {}


def _number(file: Path) -> int | None:
    with suppress(OSError, ValueError):
        return int(file.read_text(), 0)
    return None


def _gpu(node: _Node, number: int, nodes: Sequence[_Node], host: Machine) -> Gpu:
    pci_id = node.pci_id or _number(node.device / "device") or 0
    name = _NAMES.get(pci_id, f"AMD {node.arch or 'GPU'}")
    gpu = Gpu(
        name,
        AMD.name,
        None,
        None,
        None,
        handle=str(number),
        index=number,
        arch=arch_under(os.environ, node.arch),
    )
    if node.unique_id and sum(other.unique_id == node.unique_id for other in nodes) > 1:
        # The partitions of a card share one counter, which says nothing about any one of them.
        size = node.bank_bytes
        return replace(gpu, name=f"{name} partition", total_bytes=size, free_bytes=size, nominal_bytes=size)
    vram = _number(node.device / "mem_info_vram_total") or node.bank_bytes
    gtt = _number(node.device / "mem_info_gtt_total") or 0
    is_apu = (
        node.arch in (*_LARGE_APUS, *_SMALL_APUS) or pci_id == _MI300A or 0 < (vram or 0) < _SMALLEST_CARD
    )
    # An APU's VRAM is what the firmware set aside. Where the share of host RAM is larger, ROCm takes that.
    pool, total = ("gtt", gtt) if is_apu and gtt > (vram or 0) else ("vram", vram)
    counter = node.device / f"mem_info_{pool}_used"
    free = total and total - (_number(counter) or 0)
    if free and pool == "gtt" and host.free_ram_bytes is not None:
        free = min(free, host.free_ram_bytes)
    return replace(
        gpu,
        handle=f"GPU-{node.unique_id:016x}" if node.unique_id else gpu.handle,
        total_bytes=total,
        free_bytes=free,
        nominal_bytes=total,
        unified=is_apu,
        counter=counter,
    )


@record
class _Meter:
    counter: Path

    def in_use(self) -> int | None:
        return _number(self.counter)

    def held_by(self, pids: Collection[int]) -> int:
        return 0


AMD: Vendor = Vendor(
    name="amd",
    title="AMD",
    marks=("AMD", "Radeon", "RADV"),
    accelerators=(Accelerator.ROCM, Accelerator.VULKAN),
    detect=detect_amd,
    chooser=_CHOOSER,
    outer_chooser="ROCR_VISIBLE_DEVICES",
    other_chooser="CUDA_VISIBLE_DEVICES",
    meter=lambda gpu: _Meter(gpu.counter) if gpu.counter else None,
    containers=Containers("amd.com/gpu", by_device_files(_CHOOSER, "/dev/kfd", "/dev/dri")),
    has_rules=True,
)
