"""Apple silicon, whose GPU takes a share of the RAM."""

import os
import sys
from dataclasses import replace

from kvserve.core.units import GIB
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.vendor import Accelerator, Vendor


def _detect(host: Machine) -> Machine:
    is_apple_silicon = sys.platform == "darwin" and os.uname().machine == "arm64"
    return replace(host, gpus=(apple_gpu(host.ram_bytes),)) if is_apple_silicon else host


def apple_gpu(ram_bytes: int | None) -> Gpu:
    limit = ram_bytes and _working_set(ram_bytes)
    return Gpu("Apple silicon", APPLE.name, None, limit, limit, ram_bytes, unified=True, arch="metal")


def _working_set(ram_bytes: int) -> int:
    """macOS lets the GPU use about two thirds of the RAM, or three quarters from 36 GiB."""
    return ram_bytes * 3 // 4 if ram_bytes >= 36 * GIB else ram_bytes * 2 // 3


APPLE: Vendor = Vendor(
    name="apple",
    title="Apple",
    accelerators=(Accelerator.METAL, Accelerator.VULKAN),
    detect=_detect,
    runs_checkpoints=False,
)
