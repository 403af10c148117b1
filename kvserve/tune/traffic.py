"""What is known of a server's requests, and the statistics of their lengths."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kvserve.tune.prefixes import Request

Progress = Callable[[str, float], None]
"""Told the step, and how much of it is done, from 0 to 1."""
Quantiles = Mapping[str, int | None]
SHARES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}


@dataclass
class Traffic:
    count: int
    lengths: Mapping[str, Quantiles]
    """Of the prompt, the output and their total."""
    requests: Sequence[Request] = ()
    """Empty where there is only a histogram."""
    notes: list[str] = field(default_factory=list)
    """What this input cannot tell."""
    are_bounds: bool = False
    """Each length is the upper edge of a histogram's bucket."""

    @classmethod
    def of(cls, requests: Sequence[Request], notes: list[str]) -> "Traffic":
        names = ("prompt", "output", "total")
        lengths = {name: quantiles(getattr(request, name) for request in requests) for name in names}
        return cls(len(requests), lengths, requests, notes)

    @cached_property
    def has_prefixes(self) -> bool:
        return bool(self.requests and self.requests[0].path)

    def refused(self, context: int) -> float | None:
        """The share of requests whose prompt and answer do not fit together."""
        if not self.requests:
            return None
        return sum(prompt + output > context for prompt, output, _ in self.requests) / len(self.requests)


def quantiles(values: Iterable[int]) -> Quantiles:
    """By nearest rank, so each is the length of a real request."""
    ordered = sorted(values)
    return {name: ordered[math.ceil(len(ordered) * share / 100) - 1] for name, share in SHARES.items()}


def quiet(step: str, share: float) -> None:
    """Shows no progress."""
