"""The ways to give a model more room: further GPUs, and host RAM."""

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Request
from kvserve.core.findings import Changes
from kvserve.planning.workers import divides_heads

_USABLE_CONTEXT = 4096


def usable_context(request: Request) -> int:
    """The least that is worth keeping everything on the GPU for."""
    return min(_USABLE_CONTEXT, request.context_limit or _USABLE_CONTEXT)


def full_splits(request: Request, count: int) -> list[tuple[int, int]]:
    """Each tensor and pipeline size that takes just so many GPUs, the fewest stages first."""
    return [
        (size, count // size)
        for size in range(count, 0, -1)
        if count % size == 0 and divides_heads(request, size) and count // size <= len(request.model.layers)
    ]


def moved_experts(backend: Backend, request: Request) -> Changes:
    """Empty where no further experts can leave the GPU."""
    can_move = backend.splits_by_layer and "cpu_experts" not in backend.unsupported
    has_some = request.gpus and request.model.experts and request.options.cpu_experts not in ("all", "auto")
    return {"cpu_experts": "auto"} if can_move and has_some else {}


def moved_layers(backend: Backend, request: Request) -> Changes:
    """Empty where no further layers can leave the GPU."""
    can_move = backend.splits_by_layer and request.gpus and request.options.gpu_layers not in (0, "auto")
    return {"gpu_layers": "auto"} if can_move else {}
