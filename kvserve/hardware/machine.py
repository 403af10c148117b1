"""A machine as planning sees it: this one, or one that `--gpu` describes."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kvserve.core.records import record


@record
class Holder:
    """Another process that holds GPU memory."""

    pid: int
    name: str
    used_bytes: int | None


@record
class Gpu:
    name: str
    vendor: str
    """Its key in `VENDORS`."""
    capability: tuple[int, int] | None
    total_bytes: int | None
    """The total that engines see, which is below nvidia-smi's."""
    free_bytes: int | None
    """Before the engine makes its CUDA context."""
    nominal_bytes: int | None = None
    """The total that nvidia-smi shows."""
    handle: str = "0"
    """Its UUID where that is known, and else its number."""
    unified: bool = False
    """It shares its memory with the host."""
    mig: bool = False
    holders: tuple[Holder, ...] = ()
    index: int | None = None
    """Its number in nvidia-smi, if CUDA gives it the same one when it counts in the order of the bus."""
    arch: str | None = None
    """What kernels are compiled for, in the vendor's words: sm90, gfx942 or metal. None is unknown."""
    counter: Path | None = None
    """The file that tells the bytes in use."""
    device: str | None = None
    """Its name in the engine's own list, such as Vulkan0, where it was found there."""

    @property
    def selector(self) -> str:
        """Its name in CUDA_VISIBLE_DEVICES. vLLM before 0.24 and SGLang's all-reduce take only numbers."""
        return self.handle if self.index is None else str(self.index)

    @property
    def capability_text(self) -> str | None:
        return "{}.{}".format(*self.capability) if self.capability else None


@record
class Machine:
    gpus: tuple[Gpu, ...] = ()
    """The visible ones."""
    is_local: bool = False
    ram_bytes: int | None = None
    free_ram_bytes: int | None = None
    driver: str | None = None
    cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver runs."""
    gpu_fault: str | None = None
    """Why a driver that is installed shows no GPU."""
    in_container: bool = False
    cards: tuple[tuple[Gpu, ...], ...] = ()
    """Every card of a real machine, visible or not. Each is one GPU, or its MIG instances."""
    choice: str | None = None
    """The value of the vendor's variable, such as CUDA_VISIBLE_DEVICES, that `gpus` follows."""
    choices: tuple[tuple[str, str], ...] = ()
    """Every variable that has a say in which GPUs are visible, with its value."""
    is_in_bus_order: bool = False
    """CUDA_DEVICE_ORDER has CUDA number the GPUs as nvidia-smi does."""
    stopped: tuple[str, ...] = ()
    """Running servers whose memory counts as free."""

    def with_each_gpu(self, changed: Callable[[Gpu], Gpu]) -> "Machine":
        """A GPU stands both in `gpus` and in `cards`."""
        cards = tuple(tuple(map(changed, card)) for card in self.cards)
        return replace(self, gpus=tuple(map(changed, self.gpus)), cards=cards)
