"""What kvserve asks of a GPU vendor. Each vendor's file fills in one record, and `vendors.py` lists them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from kvserve.hardware.machine import Machine


class Accelerator(StrEnum):
    """What a build of an engine computes on."""

    CUDA = "cuda"
    ROCM = "rocm"
    METAL = "metal"
    SYCL = "sycl"
    VULKAN = "vulkan"
    CPU = "cpu"


class Meter(Protocol):
    """The memory of one GPU. It is pickled for the supervisor, so it opens nothing until it is asked."""

    def in_use(self) -> int | None:
        """By all processes. None where the system does not say."""

    def held_by(self, pids: Collection[int]) -> int:
        """0 where the system does not say."""


class DockerRequest(NamedTuple):
    """How one container on a Docker host gets its GPUs."""

    options: Sequence[Sequence[str]]
    """Of `docker run`."""
    compose: Mapping[str, object]
    """The same, as keys of a Compose service."""
    env: Mapping[str, str] = {}


class Containers(NamedTuple):
    resource: str
    """What a Kubernetes pod asks for."""
    docker_request: Callable[[int, Sequence[str]], DockerRequest]
    """For so many GPUs, with the host's names for them if any are chosen."""


@dataclass(frozen=True)
class Vendor:
    name: str
    """As in `Gpu.vendor`."""
    title: str
    accelerators: tuple[Accelerator, ...]
    """The builds that drive its GPUs, with the usual one first."""
    detect: Callable[[Machine], Machine]
    """The host with all this vendor's GPUs, visible or not; unchanged where it has no sign of any."""
    chooser: str | None = None
    """The variable that pins a process to some of the GPUs."""
    numbering: Mapping[str, str] = field(default_factory=dict)
    """Variables that make the numbers in `chooser` mean what they mean to kvserve."""
    meter: Callable[[str], Meter] | None = None
    """From a GPU's handle."""
    containers: Containers | None = None
    """None where no container can use its GPUs."""
    has_rules: bool = False
    """The engines' kernel and overhead rules cover its GPUs."""
    runs_checkpoints: bool = True
    """The engines that load Hugging Face checkpoints have a build for its GPUs."""
