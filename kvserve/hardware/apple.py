"""Apple silicon, whose GPU takes a share of the RAM."""

import os
import sys
from dataclasses import replace

from kvserve.core.units import GIB, MIB
from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.vendor import Accelerator, Vendor

_LARGER_SHARES_FROM = 26
# GiB of RAM from which each share holds, as logs of llama.cpp show them.
_SHARES = {0: 2 / 3, 16: 0.74, 32: 0.78, 64: 0.81, 128: 0.84, 256: 0.87, 512: 0.90625}
_OLDER_SHARES = {0: 2 / 3, 36: 0.75}


def _detect(host: Machine) -> Machine:
    return detect_mac(host) if sys.platform == "darwin" and os.uname().machine == "arm64" else host


def detect_mac(host: Machine, sysctl: str = "/usr/sbin/sysctl") -> Machine:
    import subprocess

    names = ("machdep.cpu.brand_string", "kern.osproductversion", "iogpu.wired_limit_mb")
    try:
        # It prints those that it knows, and fails for the limit before macOS 14.
        lines = subprocess.run([sysctl, *names], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        lines = ""
    values = dict(line.partition(": ")[::2] for line in lines.splitlines())
    chip, version, wired = (values.get(name, "") for name in names)
    macos = version.partition(".")[0]
    gpu = apple_gpu(host.ram_bytes, chip or "Apple silicon", int(macos) if macos.isdecimal() else 0)
    if limit := wired.isdecimal() and int(wired) * MIB:
        gpu = replace(gpu, total_bytes=limit, free_bytes=limit)
    return replace(host, gpus=(gpu,))


def apple_gpu(ram_bytes: int | None, name: str, macos: int = _LARGER_SHARES_FROM) -> Gpu:
    """Its total is Metal's working set, which follows from the RAM and the release of macOS."""
    shares = _SHARES if macos >= _LARGER_SHARES_FROM else _OLDER_SHARES
    limit = ram_bytes and int(ram_bytes * shares[max(gib for gib in shares if gib * GIB <= ram_bytes)])
    return Gpu(name, APPLE.name, None, limit, limit, ram_bytes, unified=True, arch="metal")


APPLE: Vendor = Vendor(
    name="apple",
    title="Apple",
    marks=("Apple",),
    accelerators=(Accelerator.METAL, Accelerator.VULKAN),
    detect=_detect,
    runs_checkpoints=False,
)
