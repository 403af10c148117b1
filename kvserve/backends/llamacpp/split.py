"""Which GPU gets each layer (load_tensors in src/llama-model.cpp)."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from kvserve.backends.llamacpp import history
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.core.units import MIB


class Split(NamedTuple):
    owners: tuple[int | None, ...]
    """For each layer and then the output matrix, a position among the request's GPUs. None is the host."""
    parts: tuple[float, ...]
    """Each GPU's share."""
    mode: str

    def of_layers(self, gpu: int, sizes: Sequence[float]) -> float:
        """This GPU's bytes of what stays with its layer, as the cache and the experts do."""
        if self.mode == "tensor":
            return (sum(sizes) - self.on_host(sizes)) * self.parts[gpu]
        return sum(size for size, owner in zip(sizes, self.owners, strict=False) if owner == gpu)

    def of_matrices(self, gpu: int, sizes: Sequence[float]) -> float:
        return (self._replace(mode="tensor") if self.mode == "row" else self).of_layers(gpu, sizes)

    def on_host(self, sizes: Sequence[float]) -> float:
        return sum(size for size, owner in zip(sizes, self.owners, strict=False) if owner is None)

    def uses(self, gpu: int) -> bool:
        return gpu in self.owners or (self.mode in ("row", "tensor") and self.parts[gpu] > 0)


def layers_on_gpu(runtime: Runtime) -> range:
    """The last ones. The number after the model's last layer is the output matrix."""
    count, wanted = runtime.blocks, runtime.gpu_layers
    first = max(0, count + (runtime.release in history.OUTPUT_IS_FIRST_OFFLOADED) - wanted)
    return range(first, min(count + 1, first + wanted) if runtime.gpus else first)


def split_layers(runtime: Runtime, shares: Sequence[float]) -> Split:
    """Without shares, the engine divides by free memory."""
    gpus, offloaded = runtime.gpus, layers_on_gpu(runtime)
    given = [*shares, *[0.0] * len(gpus)][: len(gpus)]
    if not any(given):
        free = [float(gpu.free_bytes or 0) for gpu in gpus]
        given = free if all(free) else [1.0] * len(gpus)
    ends = [end / sum(given) for end in accumulate(given)][:-1]
    owners = (
        runtime.positions[bisect_right(ends, (at - offloaded.start) / len(offloaded))]
        if at in offloaded
        else None
        for at in range(runtime.blocks + 1)
    )
    mode = runtime.split_mode if runtime.model.layers else "tensor"
    parts = {at: share / sum(given) for at, share in zip(runtime.positions, given, strict=True)}
    return Split(tuple(owners), tuple(parts.get(at, 0.0) for at in range(len(runtime.request.gpus))), mode)


def balance(sizes: Sequence[float], rooms: Sequence[float]) -> tuple[int, ...]:
    """How many layers in a row each GPU takes, so that the fullest one has the most room left."""

    def counts(spare: float) -> list[int]:
        taken, start = [], 0
        for room in rooms:
            end = max(start, bisect_right(totals, totals[start] + room - spare) - 1)
            taken.append(end - start)
            start = end
        return taken

    totals = [0.0, *accumulate(sizes)]
    low, high = min(rooms) - totals[-1] - MIB, max(rooms)
    while high - low > MIB:
        middle = (low + high) / 2
        low, high = (middle, high) if sum(counts(middle)) == len(sizes) else (low, middle)
    return tuple(counts(low))
