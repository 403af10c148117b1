"""Count the requests in an engine's log, where its metrics leave them out."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate

from kvserve.backends.contract.monitor import Monitor
from kvserve.core.observation import Counters, Histogram

_DIGITS = 3
"""A length is rounded up to this many, so that a histogram stays small however long the server runs."""


class Tally:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._own = self._served = self._refused = self._prompt_tokens = self._cached_tokens = 0
        self._prompts: Counter[int] = Counter()
        self._outputs: Counter[int] = Counter()

    def read(self, line: str) -> None:
        if not (request := self._monitor.logged_request(line)):
            return
        if self._own < self._monitor.own_completions and not request.is_refused:
            self._own += 1
            return
        if request.prompt:
            self._prompts[_edge(request.prompt)] += 1
        if request.is_refused:
            self._refused += 1
            return
        self._served += 1
        self._prompt_tokens += request.prompt
        self._cached_tokens += request.cached
        self._outputs[_edge(request.output)] += 1

    def added_to(self, counters: Counters | None) -> Counters | None:
        """A log that has shown no request, not even ours, may be one that never does."""
        if not (self._own or self._served or self._refused):
            return counters
        counters = counters or Counters()
        if counters.prefix_hits is None:
            counters = replace(counters, prefix_queries=self._prompt_tokens, prefix_hits=self._cached_tokens)
        return replace(
            counters,
            requests=self._served,
            too_long=self._refused,
            prompt_lengths=_histogram(self._prompts),
            output_lengths=_histogram(self._outputs),
        )


def _edge(length: int) -> int:
    return length + -length % int(10 ** max(0, len(str(length)) - _DIGITS))


def _histogram(counts: Counter[int]) -> Histogram:
    copy = dict(counts)  # another thread adds to it
    edges = sorted(copy)
    return dict(zip(edges, accumulate(copy[edge] for edge in edges), strict=True))
