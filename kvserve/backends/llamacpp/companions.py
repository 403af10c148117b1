"""The memory of what is loaded beside the model: a draft, adapters and a projector."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from kvserve.backends.llamacpp import history, layout, overheads, weights
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.backends.llamacpp.split import Split, split_layers
from kvserve.core.memory import Role, Span
from kvserve.core.settings import Settings

_NONE = Span.exactly(0)


class Load(NamedTuple):
    """One named part, over all devices."""

    name: str
    role: Role
    on_host: Span
    on_gpus: Sequence[Span] = ()


def loads(runtime: Runtime, settings: Settings, split: Split) -> Iterator[Load]:
    """`split` is the main model's."""
    if runtime.state_copies:
        states = [size * runtime.state_copies for size in layout.state_bytes(runtime)]
        yield _cache("draft state", runtime, split, states)
    if draft := runtime.draft:
        # A draft is divided over the GPUs as the main model is.
        shares = [split.parts[at] for at in draft.positions]
        yield from _draft(draft, settings, split_layers(draft, shares))
    named = (*runtime.request.adapters.values(), *runtime.request.passed_adapters)
    if adapters := [tensor for each in named for tensor in each.model.tensors]:
        yield _weights("adapters", weights.place_beside(runtime, split, tuple(adapters)))
    if size := runtime.projector_bytes:
        parts = ("projector", Role.WEIGHTS, Span.exactly(size))
        buffer = ("projector's buffer", Role.OVERHEAD, overheads.PROJECTOR_BUFFER)
        for name, role, span in (parts, buffer):
            is_on_gpu = runtime.gpus and runtime.projector_on_gpu
            yield Load(name, role, _NONE, [span]) if is_on_gpu else Load(name, role, span)


def _draft(draft: Runtime, settings: Settings, split: Split) -> Iterator[Load]:
    if placed := weights.place(draft, split):
        yield _weights("draft weights", placed)
    if not draft.model.layers:
        return
    settings, copies = replace(settings, k=draft.k, v=draft.v), 1
    if draft.release not in history.ONE_DRAFT_CONTEXT:
        each = settings.context * (settings.concurrency if draft.shares_pool else 1)
        settings, copies = replace(settings, context=draft.own_context or each, concurrency=1), draft.slots
        draft = replace(draft, slots=1)
    cells = layout.count_cells(draft, settings)
    caches = layout.layer_bytes(draft, cells, layout.cell_bytes(draft, settings))
    yield _cache("draft cache", draft, split, [size * copies for size in caches])
    buffer = overheads.compute_buffer(draft, settings, cells) * copies
    first = next((at for at, layer in enumerate(draft.model.layers) if layer.attention or layer.state), 0)
    on_gpus = [buffer if gpu in split.owners[first:] else _NONE for gpu in range(len(split.parts))]
    yield Load("draft buffer", Role.OVERHEAD, _NONE if draft.gpus else replace(buffer, low=0), on_gpus)


def _weights(name: str, placed: weights.Placed) -> Load:
    return Load(name, Role.WEIGHTS, placed.inputs + placed.experts + placed.others, placed.gpus)


def _cache(name: str, runtime: Runtime, split: Split, sizes: Sequence[float]) -> Load:
    if not runtime.cache_on_gpu:
        return Load(name, Role.CACHE, Span.exactly(sum(sizes)))
    on_gpus = [Span.exactly(split.of_layers(gpu, sizes)) for gpu in range(len(split.parts))]
    return Load(name, Role.CACHE, Span.exactly(split.on_host(sizes)), on_gpus)
