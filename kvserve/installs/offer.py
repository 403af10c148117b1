"""What a source of engines is asked for, and what it offers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kvserve.core.errors import EngineFailed
from kvserve.core.releases import Release
from kvserve.hardware.machine import Machine
from kvserve.installs.store import Install

Cuda = tuple[int, int]

OLDEST_DRIVERS = {12: 525, 13: 580}
"""By the major release of CUDA, from NVIDIA's release notes."""
_DROPS_VOLTA, _TURING = 13, (7, 5)
_KNOWS_BLACKWELL, _BLACKWELL = (12, 8), (10, 0)


class NoBuild(EngineFailed):
    """This source has nothing that suits. Another may."""


class Unreachable(EngineFailed):
    """The network failed. What was downloaded whole is kept for the next try."""


@dataclass(frozen=True)
class Wanted:
    engine: str
    release: Release | None
    """None is the source's newest."""
    variant: str
    machine: Machine

    def __str__(self) -> str:
        return f"{self.variant} build of {self.engine}" + (f" {self.release}" if self.release else "")


class Package(NamedTuple):
    name: str
    size: int | None
    sha256: str


class Job(NamedTuple):
    folder: Path
    downloads: Path
    on_progress: Callable[[int], None]
    """Told the bytes downloaded so far."""


@dataclass(frozen=True)
class Offer:
    install: Install
    build: str
    """In the source's own words."""
    packages: tuple[Package, ...]
    unpack: Callable[[Job], None]
    """Downloads exactly these packages, checks their hashes, and fills the folder."""

    @property
    def size(self) -> int:
        return sum(package.size or 0 for package in self.packages)


def cuda_obstacle(toolkit: Cuda, machine: Machine) -> str | None:
    """Why a build for this CUDA cannot run here. A driver runs every toolkit of its own major release."""
    if machine.cuda and machine.cuda[0] < toolkit[0]:
        oldest = OLDEST_DRIVERS.get(toolkit[0])
        return (
            f"it is built for CUDA {toolkit[0]}, and driver {machine.driver} runs only CUDA {machine.cuda[0]}"
            + (f" (CUDA {toolkit[0]} needs driver {oldest} or later)" if oldest else "")
        )
    for gpu in machine.gpus:
        is_too_old = gpu.capability and gpu.capability < _TURING and toolkit[0] >= _DROPS_VOLTA
        is_too_new = gpu.capability and gpu.capability >= _BLACKWELL and toolkit < _KNOWS_BLACKWELL
        if is_too_old or is_too_new:
            return f"it is built for CUDA {toolkit[0]}.{toolkit[1]}, which has no kernels for the {gpu.name}"
    return None


def usable_toolkits(toolkits: Iterable[Cuda], wanted: Wanted, source: str) -> set[Cuda]:
    """Those of the newest major release that runs here."""
    obstacles = {toolkit: cuda_obstacle(toolkit, wanted.machine) for toolkit in toolkits}
    usable = {toolkit for toolkit, obstacle in obstacles.items() if not obstacle}
    if obstacles and not usable:
        raise NoBuild(f"The {wanted} from {source} cannot run here: {obstacles[min(obstacles)]}.")
    return {toolkit for toolkit in usable if toolkit[0] == max(usable)[0]}
