"""What the installed vLLM said of a command. It holds for any context and any budget."""

from bisect import bisect_right
from dataclasses import KW_ONLY
from typing import NamedTuple

from kvserve.backends.contract.effects import Effect
from kvserve.backends.contract.records import Answer, Request
from kvserve.backends.vllm import rules, speculation
from kvserve.core.records import record

_COUNTED_FLAGS = {
    *("--hf-overrides", "--hf-config-path", "--model-impl", "--model-class-overrides"),
    *("--disable-sliding-window", "--mamba-block-size", "--async-scheduling-depth", "--dcp-q-replicate"),
}
"""They change only the model that is built, or its cache. Others change what the probe cannot see."""


class Flight(NamedTuple):
    """From a context of `start`, a request takes `blocks`, and `rise` more with every `width` tokens."""

    start: int
    blocks: int
    width: int
    rise: int


class Demand(NamedTuple):
    """What a request takes from the pool, for one group of layers."""

    block: int
    flights: tuple[Flight, ...]

    def blocks(self, context: int) -> int:
        flight = self.flights[bisect_right(self.flights, context, key=lambda each: each.start) - 1]
        return flight.blocks + (context - flight.start) // flight.width * flight.rise


@record
class Stage:
    """On one of its GPUs."""

    block_bytes: int
    model_bytes: int
    draft_bytes: int
    adapter_bytes: int


@record
class VllmAnswer(Answer):
    _: KW_ONLY
    attention_backend: str | None
    block_size: int
    has_state: bool
    knows_weights: bool
    """False where their types depend on files that are not here yet."""
    stages: tuple[Stage, ...]
    demands: tuple[Demand, ...]

    settles = (
        *(rules.NO_BACKEND, rules.FORCED_BACKEND, rules.BACKEND_UNKNOWN, rules.TRITON_FP8),
        *(rules.E5M2_CHECKPOINT, rules.FLAG_ABSENT),
    )

    def __post_init__(self) -> None:
        steps = [flight.width for demand in self.demands for flight in demand.flights]
        sizes = (
            max(stage.block_bytes for stage in self.stages),
            sum(each.blocks(1) for each in self.demands),
        )
        if min(*sizes, *steps, *(each.block for each in self.demands)) < 1:
            raise ValueError("no cache has such sizes")

    def accounts_for(self, flag: str, effect: Effect) -> bool:
        return flag.partition(".")[0] in _COUNTED_FLAGS or effect is speculation.UNSIZED


def answer_of(request: Request) -> VllmAnswer | None:
    return request.answer if isinstance(request.answer, VllmAnswer) else None
