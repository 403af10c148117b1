"""A machine as planning sees it: this one, or one that `--gpu` describes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Holder:
    """Another process that holds GPU memory."""

    pid: int
    name: str
    used_bytes: int | None


@dataclass(frozen=True)
class Gpu:
    name: str
    vendor: str
    """nvidia, amd or apple."""
    capability: tuple[int, int] | None
    total_bytes: int | None
    """The total that engines see, which is below nvidia-smi's."""
    free_bytes: int | None
    """Before the engine makes its CUDA context."""
    nominal_bytes: int | None = None
    """The total that nvidia-smi shows."""
    handle: str = "0"
    """What names this GPU in CUDA_VISIBLE_DEVICES: a UUID where it is known."""
    unified: bool = False
    """It shares its memory with the host."""
    mig: bool = False
    holders: tuple[Holder, ...] = ()

    @property
    def capability_text(self) -> str | None:
        return "{}.{}".format(*self.capability) if self.capability else None


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    is_local: bool = False
    ram_bytes: int | None = None
    free_ram_bytes: int | None = None
    driver: str | None = None
    cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver runs."""
    gpu_fault: str | None = None
    """Why a driver that is installed shows no GPU."""
    in_container: bool = False
