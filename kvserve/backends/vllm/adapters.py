"""vLLM's LoRA slots. Each has the highest rank on every linear layer, whatever the adapters change."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Request
from kvserve.backends.shared.makeup import adapter_widths, stated_ranks
from kvserve.core.memory import Span
from kvserve.model.description import Layer
from kvserve.model.metadata import Metadata

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values of --max-lora-rank, in config/lora.py."""
USUAL_RANK = 16


class Lora(NamedTuple):
    slots: int
    rank: int
    is_whole: bool
    """No flag leaves modules out, or splits the inputs over the GPUs."""


def read(flag: PassedFlag) -> dict[str, str] | None:
    """vLLM also takes a JSON object for each."""
    named = {}
    for value in flag.values:
        if pair := re.fullmatch(r"([^=,]+)=([^=,]+)", value):
            named[pair[1]] = pair[2]
            continue
        entry = Metadata()
        with suppress(ValueError, RecursionError, TypeError):
            entry = Metadata(json.loads(value))
        name, path = entry.text("name"), entry.text("path")
        if not name or not path:
            raise ValueError("it takes NAME=PATH for each adapter")
        if len(entry) > 2:
            return None
        named[name] = path
    return named


def highest_rank(request: Request) -> int:
    return max(filter(None, stated_ranks(request)), default=0)


def lora_of(request: Request, flags: Passed) -> Lora | None:
    switch = flags.last("--enable-lora")
    if switch.is_negated if switch else not request.adapters:
        return None
    enough = next((rank for rank in RANKS if rank >= max(USUAL_RANK, highest_rank(request))), RANKS[-1])
    is_whole = not (flags.last("--lora-target-modules") or flags.is_on("--fully-sharded-loras"))
    slots, rank = flags.number("--max-loras") or 1, flags.number("--max-lora-rank") or enough
    return Lora(max(1, slots), max(1, rank), is_whole)


def slot_bytes(request: Request, lora: Lora, layers: tuple[Layer, ...], width: int) -> Span | None:
    """For these layers, on one GPU."""
    model, split = request.model, request.options.parallel
    if not layers or not (hidden := model.hidden_size):
        return None
    ranks = split.tensor * (split.data if model.experts else 1)
    shares = split.tensor, ranks, ranks if split.expert else 1
    values = sum(size for layer in layers for _, size in adapter_widths(model, layer, *shares))
    # A recurrent layer has six projections of the input and one output, of about that width together.
    values += sum(hidden * (7 + 5 / split.tensor) for layer in layers if layer.state)
    # Whether the embedding and the output get slots depends on the model and the release.
    ends = (model.vocab_size or 0) * (1 + 1 / split.tensor) + 2 * hidden
    each = lora.rank * lora.slots * width
    is_plain = lora.is_whole and not (model.is_mla or model.is_recurrent or model.experts)
    low, high = (1, 1.02) if is_plain else (0.7 * lora.is_whole, 1.3)
    return Span(*(round(each * size) for size in (values * low, values + ends / 2, (values + ends) * high)))
