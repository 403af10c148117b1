"""How llama.cpp is going to run, whichever of the two servers is in front of it."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from kvserve.backends.contract.records import Request
from kvserve.core.releases import Release, release
from kvserve.hardware.machine import Gpu

EVERY_LAYER = 999
USUAL_CHUNK = 512


@dataclass(frozen=True)
class Runtime:
    """The profile and the passed-through flags together."""

    request: Request
    release: Release
    """Of the llama.cpp inside."""
    gpus: tuple[Gpu, ...]
    """Those that get layers."""
    gpu_layers: int
    chunk: int
    """Tokens in one pass of prefill: the physical batch."""
    full_window: bool
    cache_on_gpu: bool
    slots: int = 1
    shares_pool: bool = False
    split_mode: str = "layer"
    shares: tuple[float, ...] = ()
    """How the layers are divided over the GPUs. Default: by free memory."""
    chooses_attention: bool = False
    """Flash attention can be left to the engine."""
    reserves_logits: bool = True
    """It keeps room for the logits of every token of a chunk."""
    maps_weights: bool = True
    moves_weights: str | None = None
    """A passed flag that takes an unknown part of the weights off the GPU."""

    def since(self, text: str) -> bool:
        return self.release.at_least(text)

    @property
    def accelerator(self) -> str:
        if not self.gpus:
            return "cpu"
        usual = {"nvidia": "cuda", "amd": "rocm", "apple": "metal"}
        return self.request.engine.accelerator or usual.get(self.gpus[0].vendor, "unknown")


def comparable(named: Release) -> Release:
    """Build numbers went on beside the dotted versions: b10791 calls itself 0.3.0."""
    if not named.is_build or named < release("b10791"):
        return named
    return release("0.3.0" if named <= release("b10819") else "0.4.0")


def wanted_gpu_layers(request: Request) -> int:
    layers, count = request.options.gpu_layers, len(request.model.layers)
    if not request.gpus:
        return 0
    return EVERY_LAYER if layers == "all" or 0 < count < layers else layers


def wanted_chunk(request: Request) -> int:
    chunk = request.options.chunked_prefill
    return chunk if isinstance(chunk, int) else USUAL_CHUNK


def passed_gpu_layers(request: Request, flag: str) -> int:
    """A passed 99 stands for all layers in a profile, but the engine takes it as it is."""
    passed = request.passed.number(flag)
    return passed if passed is not None and passed >= 0 else wanted_gpu_layers(request)


def gpus_with_layers(request: Request, layers: int, only: Iterable[int] | None) -> tuple[Gpu, ...]:
    """`only` holds positions among the request's GPUs."""
    if not layers or request.engine.accelerator == "cpu":
        return ()
    chosen = tuple(request.gpus[at] for at in only or () if 0 <= at < len(request.gpus))
    return chosen or request.gpus


def read_shares(words: Iterable[str]) -> tuple[float, ...]:
    with suppress(ValueError):
        shares = tuple(map(float, words))
        if all(0 <= share < 1e12 for share in shares):
            return shares
    return ()


def first_passed(request: Request, *names: str) -> str | None:
    flag = next((flag for flag in request.passed if flag.is_called(*names)), None)
    return flag.name if flag else None
