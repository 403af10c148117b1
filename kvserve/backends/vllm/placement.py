"""Where vLLM puts the layers: in which pipeline stage, and which of their weights on the host."""

from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.records import Request
from kvserve.core.memory import Span
from kvserve.core.units import GIB

PARTITION_VARIABLE = "VLLM_PP_LAYER_PARTITION"


class Loaded(NamedTuple):
    """The weights on one GPU. None is unknown."""

    model: Span | None
    draft: Span | None
    adapters: Span | None
    offloaded: int

    @property
    def likely(self) -> int:
        return sum(part.likely for part in (self.model, self.draft, self.adapters) if part)


class Offload(NamedTuple):
    """Either so many bytes of each GPU, or the last layers of each group, which are fetched ahead."""

    size: int = 0
    group: int = 0
    in_group: int = 1
    ahead: int = 1
    only_experts: bool = False


def offload_of(flags: Passed) -> Offload:
    """After model_executor/offloader/."""
    backend, group = flags.value("--offload-backend"), max(0, flags.number("--offload-group-size") or 0)
    if backend == "prefetch" or (group and backend != "uva"):
        in_group, ahead = (
            flags.number(f"--offload-{name}") or 1 for name in ("num-in-group", "prefetch-step")
        )
        return Offload(0, group, in_group, max(0, ahead), bool(flags.last("--offload-params")))
    with suppress(ValueError, OverflowError):
        size = max(0, int(float(flags.value("--cpu-offload-gb") or 0) * GIB))
        return Offload(size, only_experts=bool(flags.last("--cpu-offload-params")))
    return Offload()


def given_partition(request: Request) -> list[int] | None:
    """None where the variable is unset, or is not one count for each stage that add up to the layers."""
    words = request.options.env.get(PARTITION_VARIABLE, "").split(",")
    with suppress(ValueError):
        sizes = [int(word) for word in words]
        is_whole = sum(sizes) == len(request.model.layers) and min(sizes) >= 0
        return sizes if is_whole and len(sizes) == request.options.parallel.pipeline else None
    return None


def stages_of(request: Request) -> tuple[range, ...]:
    """The remainder goes to the stages before the last, which has the output layer to carry."""
    count = request.options.parallel.pipeline
    each, extra = divmod(len(request.model.layers), count)
    sizes = given_partition(request) or [each + (count - 1 - extra <= at < count - 1) for at in range(count)]
    return tuple(range(*ends) for ends in pairwise(accumulate(sizes, initial=0)))
