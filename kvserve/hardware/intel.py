"""Intel GPUs. The kernel's files do not tell their memory, so they are found in an engine's own list."""

from kvserve.hardware.vendor import Accelerator, Containers, Vendor, by_device_files

_CHOOSER = "ZE_AFFINITY_MASK"

INTEL = Vendor(
    name="intel",
    title="Intel",
    marks=("Intel",),
    accelerators=(Accelerator.SYCL, Accelerator.VULKAN),
    chooser=_CHOOSER,
    containers=Containers("gpu.intel.com/xe", by_device_files(_CHOOSER, "/dev/dri")),
    runs_checkpoints=False,
)
