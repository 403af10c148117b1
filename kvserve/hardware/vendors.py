"""The table of GPU vendors."""

from collections.abc import Iterable

from kvserve.hardware.amd import AMD
from kvserve.hardware.apple import APPLE
from kvserve.hardware.intel import INTEL
from kvserve.hardware.machine import Gpu
from kvserve.hardware.nvidia import NVIDIA
from kvserve.hardware.vendor import Accelerator, Meter, Vendor

OTHER = Vendor("other", "another vendor", (Accelerator.VULKAN,), runs_checkpoints=False)
# Detection takes the first that the machine has.
VENDORS = {vendor.name: vendor for vendor in (APPLE, NVIDIA, AMD, INTEL, OTHER)}
CHOOSERS = tuple(vendor.chooser for vendor in VENDORS.values() if vendor.chooser)


def vendor_of(gpu: Gpu) -> Vendor:
    return VENDORS[gpu.vendor]


def meters_of(gpus: Iterable[Gpu]) -> tuple[Meter, ...]:
    """For those whose vendor tells what is in use."""
    return tuple(filter(None, (meter(gpu) for gpu in gpus if (meter := vendor_of(gpu).meter))))
