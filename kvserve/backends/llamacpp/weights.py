"""Which device holds each tensor (load_tensors in src/llama-model.cpp, and llama-model-loader.cpp)."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from kvserve.backends.llamacpp import overheads
from kvserve.backends.llamacpp.overrides import EXPERTS, Override
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.backends.llamacpp.split import Split
from kvserve.core.memory import Span
from kvserve.model.description import Model, Tensors, Weights

# Lookup tables, which stay on the host.
_INPUTS = ("token_embd", "per_layer_token_embd", "position_embd", "token_types", "value_embd")
_IN_LAYER = re.compile(r"blk\.(\d{1,6})\b")
# Bytes for one value of an embedding matrix: Q2_K, the usual Q4_K, and 16 bits.
_VALUE_BYTES = (0.32, 0.5625, 2.0)
# The experts' share of a layer's bytes is 0.93 in gpt-oss-20b and 0.98 in Qwen3-30B-A3B.
_EXPERT_SHARES = (0.85, 0.95, 0.99)


class Placed(NamedTuple):
    gpus: tuple[Span, ...]
    inputs: Span
    experts: Span
    others: Span
    """The last three are on the host."""
    by_layer: tuple[int, ...]
    """What goes with each layer, and with the output matrix."""
    widest_on_host: int
    """The most bytes that one layer has there."""


class _Sorted(NamedTuple):
    """By layer, with the output matrix last."""

    experts: list[int]
    others: list[int]
    moved: list[int]
    """To the host, by an override."""
    moved_experts: int
    pinned: dict[int, int]
    """By the GPU that an override names."""
    inputs: int
    tied: int
    """The copy of the embedding that serves as the output matrix, where no override moves it."""


def place(runtime: Runtime, split: Split) -> Placed | None:
    model = runtime.model
    if not model.weights:
        return None
    tables = (listed,) if (listed := model.tensors) else tuple(_estimates(model, model.weights))
    skipped = range(len(model.layers), runtime.blocks) if model.layers else range(0)
    loaded = tuple(range(0) if loads else skipped for loads in runtime.loads_prediction_layers)
    return _placed(tables, loaded, runtime.overrides, split, model.weights.error)


def place_beside(runtime: Runtime, split: Split, tensors: Tensors) -> Placed:
    """An adapter's tensors, each of which goes where the one that it changes is."""
    return _placed((tensors,), (range(0),), runtime.overrides, split, 0)


@lru_cache(maxsize=256)
def _placed(
    tables: Sequence[Tensors],
    skips: Sequence[range],
    overrides: Sequence[Override],
    split: Split,
    error: float,
) -> Placed:
    """The first table and the first skip are the likely ones, and the others widen the spans."""
    variants = [_sort(table, skip, overrides, len(split.owners) - 1) for table in tables for skip in skips]

    def span(sizes: Sequence[float]) -> Span:
        return Span(round(min(sizes) * (1 - error)), round(sizes[0]), round(max(sizes) * (1 + error)))

    def on_gpu(each: _Sorted, gpu: int) -> float:
        others = split.of_matrices(gpu, [*each.others[:-1], each.others[-1] + each.tied])
        return others + split.of_layers(gpu, each.experts) + each.pinned.get(gpu, 0)

    likely = variants[0]
    whole = [experts + others for experts, others in zip(likely.experts, likely.others, strict=True)]
    left = [
        moved + size * (at is None) for moved, size, at in zip(likely.moved, whole, split.owners, strict=True)
    ]
    return Placed(
        tuple(span([on_gpu(each, gpu) for each in variants]) for gpu in range(len(split.parts))),
        span([each.inputs for each in variants]),
        span([split.on_host(each.experts) + each.moved_experts for each in variants]),
        span([split.on_host(each.others) + sum(each.moved) - each.moved_experts for each in variants]),
        (*whole[:-1], whole[-1] + likely.tied),
        max(left[:-1], default=0),
    )


@lru_cache(maxsize=256)
def _sort(tensors: Tensors, skipped: range, overrides: Sequence[Override], blocks: int) -> _Sorted:
    experts, others, moved = ([0] * (blocks + 1) for _ in range(3))
    pinned: dict[int, int] = {}
    moved_experts = inputs = tied = 0
    is_tied = not any(name.partition(".")[0] == "output" for name, _ in tensors)
    searches = [(re.compile(each.pattern).search, each) for each in overrides]
    for name, size in tensors:
        in_layer, part = _IN_LAYER.match(name), name.partition(".")[0]
        at, is_expert = min(int(in_layer[1]), blocks) if in_layer else blocks, re.search(EXPERTS, name)
        override = next((each for search, each in searches if search(name)), None)
        if in_layer and at in skipped:
            continue
        if override and override.gpu is not None:
            pinned[override.gpu] = pinned.get(override.gpu, 0) + size
        elif part in _INPUTS:
            inputs += size
            tied += size if is_tied and part == "token_embd" and not override else 0
        elif override:
            moved[at] += size
            moved_experts += size if is_expert else 0
        else:
            (experts if is_expert else others)[at] += size
    return _Sorted(experts, others, moved, moved_experts, pinned, inputs, tied)


def _estimates(model: Model, weights: Weights) -> Iterator[Tensors]:
    """Tensor tables that a model could have, of which only the total is known. The likely one is first."""
    least, likely, most = (
        weights.embedding_bytes or min(round(size.vocabulary * size.hidden * each), weights.total_bytes // 3)
        for size, each in zip(overheads.sizes_of(model), _VALUE_BYTES, strict=True)
    )
    few, usual, many = _EXPERT_SHARES if model.experts else (0, 0, 0)
    matrices = ("token_embd",) if model.tied_embeddings else ("token_embd", "output")
    corners = ((likely, usual), (least, few), (most, few), (least, many), (most, many))
    for matrix, share in dict.fromkeys(corners):
        yield _even_table(weights.total_bytes, matrices, matrix, max(1, len(model.layers)), share)


@lru_cache(maxsize=64)
def _even_table(total: int, matrices: Sequence[str], matrix: int, count: int, share: float) -> Tensors:
    layer = (total - len(matrices) * matrix) / count
    sizes = {"ffn_up_exps": round(layer * share), "others": round(layer * (1 - share))}
    in_layers = ((f"blk.{at}.{name}", size) for at in range(count) for name, size in sizes.items())
    return (*((name, matrix) for name in matrices), *in_layers)
