"""What a simulated cache does. An engine's module has a subclass, and `cache_of(plan, capacity)`."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from kvserve.tune.curve import LruCurve
from kvserve.tune.prefixes import Request, Segment


class NotModelled(Exception):
    """Why there is no hit rate."""


class Outcome(NamedTuple):
    cached: list[int]
    """For each request, the prompt tokens that it found when it was first admitted."""
    preemptions: int | None

    def hit_rate(self, requests: Sequence[Request]) -> float:
        return sum(self.cached) / sum(request.prompt for request in requests)


@dataclass(frozen=True, kw_only=True)
class Cache(ABC):
    serves_many: ClassVar[bool] = True
    """Requests that run side by side are simulated."""

    tokens: int
    context: int
    host_tokens: int = 0
    """What host RAM holds."""
    reuses: bool = True

    @property
    def reach(self) -> int:
        """The different tokens that it can hold. A host tier holds a copy of all that the GPU does."""
        return max(self.tokens, self.host_tokens)

    @property
    def is_proved(self) -> bool:
        """Such a setting was held against a real engine."""
        return not self.host_tokens

    @property
    def longest(self) -> int:
        """The most tokens of one request."""
        return min(self.context, self.tokens)

    def served(self, requests: Sequence[Request]) -> list[Request]:
        """Those that the engine takes, each with the output that it gets."""
        longest = self.longest
        return [request for request in requests if request.prompt + max(1, request.output) <= longest]

    @abstractmethod
    def simulate(self, served: Sequence[Request], clients: int) -> Outcome:
        """From an empty cache. Each client sends the next request as soon as its last is answered."""

    def curve(self, served: Sequence[Request], sizes: Sequence[int]) -> dict[int, float]:
        """The hit rate at those values of `reach`, or at some of them, with one request at a time."""
        lru = LruCurve(served)
        return {size: lru.at(size) for size in sizes}


class HostTier:
    """A copy of every prompt in host RAM, from which the least recently used tokens go first."""

    def __init__(self, tokens: int) -> None:
        self._free = tokens
        self._held: OrderedDict[Segment, int] = OrderedDict()

    def use(self, request: Request) -> int:
        """Stores the prompt, and returns how much of it was there."""
        found = 0
        for segment in reversed(request.path):
            found += self._held.pop(segment, 0)
            self._held[segment] = segment.end - segment.start
        self._free -= request.prompt - found
        while self._free < 0:
            oldest, tokens = next(iter(self._held.items()))
            self._held[oldest] = left = max(0, tokens + self._free)
            self._free += tokens - left
            if not left:
                del self._held[oldest]
        return min(found, request.prompt - 1)


def host_tokens(offload_bytes: int | None, tokens: int, all_cache_bytes: int) -> int:
    """A token takes as much host RAM as it takes on all GPUs together."""
    return (offload_bytes or 0) * tokens // all_cache_bytes if all_cache_bytes else 0
