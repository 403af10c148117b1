"""AMD GPUs, from sysfs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.vendor import Accelerator, Containers, DockerRequest, Vendor

_CHOOSER = "HIP_VISIBLE_DEVICES"
_DEVICE_FILES = ("/dev/kfd", "/dev/dri")
_PCI_VENDOR = "0x1002"
_SMALLEST_DISCRETE_CARD = 3 * 2**30


def _detect(host: Machine) -> Machine:
    gpus = amd_gpus()
    return replace(host, gpus=gpus, cards=tuple((gpu,) for gpu in gpus))


def amd_gpus(cards: Path = Path("/sys/class/drm")) -> tuple[Gpu, ...]:
    """Discrete AMD cards. An integrated one's small carve-out says nothing about what it can hold."""
    gpus: list[Gpu] = []
    for device in sorted(cards.glob("renderD*/device")):
        with suppress(OSError, ValueError):
            total = int((device / "mem_info_vram_total").read_text())
            free = total - int((device / "mem_info_vram_used").read_text())
            if (device / "vendor").read_text().strip() == _PCI_VENDOR and total > _SMALLEST_DISCRETE_CARD:
                gpus.append(Gpu("AMD GPU", AMD.name, None, total, free, total, handle=str(len(gpus))))
    return tuple(gpus)


def _docker_request(count: int, ids: Sequence[str]) -> DockerRequest:
    """The device files expose every card, so a variable has to choose."""
    return DockerRequest(
        options=[*(["--device", device] for device in _DEVICE_FILES), ["--group-add", "video"]],
        compose={"devices": list(_DEVICE_FILES), "group_add": ["video"]},
        env={_CHOOSER: ",".join(ids)} if ids else {},
    )


AMD: Vendor = Vendor(
    name="amd",
    title="AMD",
    accelerators=(Accelerator.ROCM, Accelerator.VULKAN),
    detect=_detect,
    chooser=_CHOOSER,
    containers=Containers("amd.com/gpu", _docker_request),
)
