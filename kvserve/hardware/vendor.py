"""What kvserve asks of a GPU vendor. Each vendor's file fills in one record, and `vendors.py` lists them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from enum import StrEnum
from typing import NamedTuple, Protocol

from kvserve.core.records import record
from kvserve.hardware.machine import Gpu, Machine


class Accelerator(StrEnum):
    """What a build of an engine computes on."""

    CUDA = "cuda"
    ROCM = "rocm"
    METAL = "metal"
    SYCL = "sycl"
    VULKAN = "vulkan"
    CPU = "cpu"

    @property
    def label(self) -> str:
        return {"rocm": "ROCm", "metal": "Metal", "vulkan": "Vulkan"}.get(self.value, self.value.upper())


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


def by_device_files(chooser: str, *files: str) -> Callable[[int, Sequence[str]], DockerRequest]:
    """The device files expose every card, so a variable has to choose."""
    return lambda _, ids: DockerRequest(
        options=[*(["--device", file] for file in files), ["--group-add", "video"]],
        compose={"devices": list(files), "group_add": ["video"]},
        env={chooser: ",".join(ids)} if ids else {},
    )


@record
class Vendor:
    name: str
    """As in `Gpu.vendor`."""
    title: str
    accelerators: tuple[Accelerator, ...]
    """The builds that drive its GPUs, with the usual one first."""
    marks: tuple[str, ...] = ()
    """Words by which the name of a device shows that it is this vendor's."""
    detect: Callable[[Machine], Machine] | None = None
    """The host with all this vendor's GPUs, visible or not; unchanged where it has no sign of any."""
    chooser: str | None = None
    """The variable that pins a process to some of the GPUs."""
    outer_chooser: str | None = None
    """One that acts first, so that `chooser` counts among the GPUs that it leaves."""
    other_chooser: str | None = None
    """One that stands in where `chooser` is not set, and must not contradict it."""
    numbering: Mapping[str, str] = field(default_factory=dict)
    """Variables that make the numbers in `chooser` mean what they mean to kvserve."""
    meter: Callable[[Gpu], Meter | None] | None = None
    containers: Containers | None = None
    """None where no container can use its GPUs."""
    has_rules: bool = False
    """The rules of the engines that load checkpoints cover its GPUs. Those of llama.cpp go by the build."""
    runs_checkpoints: bool = True
    """The engines that load Hugging Face checkpoints have a build for its GPUs."""
