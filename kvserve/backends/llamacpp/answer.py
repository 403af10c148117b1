"""llama.cpp's answer: the model's layers as it caches them, to which the formulas then apply."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

from kvserve.backends.contract.effects import Effect
from kvserve.backends.contract.records import Answer
from kvserve.backends.llamacpp import rules
from kvserve.core.records import record
from kvserve.model.description import Layer, Model


class Corrections(NamedTuple):
    """The engine's figures less those of the formulas. They are exact only for what was asked."""

    cells: int = 0
    """In each stream."""
    cell_bytes: float = 0
    """What no layer describes, such as an indexer's cache, spread over all cells."""
    weights: tuple[tuple[int, int], ...] = ()
    """Positions among the request's GPUs, and bytes."""


NO_CORRECTIONS = Corrections()


@record
class Sizes(Answer):
    settles: ClassVar = (rules.ARCHITECTURE_ABSENT,)

    layers: tuple[Layer, ...]
    draft_layers: tuple[Layer, ...]
    corrections: Corrections
    types: tuple[str, str]
    asked: str
    """The other settings that the corrections depend on."""

    def describe(self, model: Model) -> Model:
        return with_layers(model, self.layers)

    def accounts_for(self, flag: str, effect: Effect) -> bool:
        return flag == "--override-kv"


def with_layers(model: Model, layers: tuple[Layer, ...]) -> Model:
    return replace(model, layers=layers, unknown_reason=None) if layers else model
