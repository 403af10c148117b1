"""What a running engine says of itself. None always means that it did not say."""

import math
from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from kvserve.core.records import record

Histogram = Mapping[float, float]
"""Each upper edge, in rising order, with the count of values up to it."""


def percentile_bound(lengths: Histogram, percent: int, own: float) -> int | None:
    """The upper edge of a percentile's bucket, without our `own` requests, which are the shortest."""
    count = max(lengths.values(), default=0) - own
    edge = next((edge for edge, below in lengths.items() if below - own >= count * percent / 100), math.inf)
    return round(edge) if count > 0 and math.isfinite(edge) else None


class Buffers(NamedTuple):
    """The bytes on one GPU, those of a draft and of adapters included."""

    weights: int
    cache: int


@record
class Observed:
    """The settings in effect, read back from the engine's log and endpoints."""

    k: str | None = None
    v: str | None = None
    context: int | None = None
    """The most tokens that one request can get."""
    capacity_tokens: int | None = None
    concurrency: float | None = None
    """Requests of that length that fit in the cache at once."""
    max_requests: int | None = None
    flash_attention: bool | None = None
    attention_backend: str | None = None
    attention_on_gpu: bool | None = None
    block_size: int | None = None
    prefix_caching: bool | None = None
    gpu_layers: int | str | None = None
    """A number, or `all`."""
    weights_bytes: int | None = None
    kv_bytes: int | None = None
    """Like `weights_bytes`: on the fullest GPU, or in host RAM where none is used."""
    working_bytes: int | None = None
    """The buffers for computing, in the same place."""
    replicas: int | None = None
    """Caches that each serve their own requests. The figures above are those of one."""
    buffers: tuple[Buffers, ...] | None = None
    """For each GPU in use."""
    speculation: str | None = None
    """The method as a profile names it, or `off`."""
    adapters: tuple[str, ...] | None = None
    has_recurrent_state: bool | None = None

    def __repr__(self) -> str:
        return f"<Observed: {self.context} tokens, K {self.k}, V {self.v}, capacity {self.capacity_tokens}>"


@record
class Verified:
    """One setting, as requested and as in effect. `ok` is None where it could not be read."""

    setting: str
    requested: object
    effective: object
    ok: bool | None


@record
class Counters:
    """One reading of an engine's metrics. The totals count from the engine's start."""

    cache_usage: float | None = None
    running: float | None = None
    waiting: float | None = None
    requests: float | None = None
    prefix_queries: float | None = None
    prefix_hits: float | None = None
    preemptions: float | None = None
    evicted_tokens: float | None = None
    too_long: float | None = None
    refused: float | None = None
    """For any fault of the request, where the engine does not tell which were too long."""
    prompt_lengths: Histogram = field(default_factory=dict)
    output_lengths: Histogram = field(default_factory=dict)
    progress: tuple[float | None, ...] = ()
    """Figures that change whenever the engine gets work done."""
    asleep: bool = False
    """It was told to pause, so it owes no answers."""


@record
class LoggedRequest:
    """The tokens of one request, as the engine's log tells them."""

    prompt: int
    output: int = 0
    cached: int = 0
    is_refused: bool = False
    """Its prompt was longer than the context. `prompt` is 0 where the log does not say by how much."""
    is_cut: bool = False
    """Its answer reached the end of the context."""
