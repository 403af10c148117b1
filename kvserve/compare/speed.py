"""Time fresh prompts, reused prefixes, and waves of concurrent requests."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import median

from kvserve.compare.client import Client, RequestFailed, Timing, all_at_once
from kvserve.compare.results import Latency, Load, Outcome, Spread
from kvserve.compare.workload import Material, Workload

_SHARED_BY_CHANCE = 8
"""Tokens that two fresh prompts may have in common: BOS, and the first digits of their numbers."""
_REUSE_TOKENS = 2


@dataclass(frozen=True)
class _Wave:
    timings: list[Timing]
    failures: list[str]
    seconds: float


def wave_count(workload: Workload) -> int:
    return len(workload.input_lengths) * len(workload.concurrency) * (workload.repeats + 1)


def measure(
    client: Client, workload: Workload, material: Material, into: Outcome, advance: Callable[[], None]
) -> None:
    """The first wave of each kind is a warm-up, and its times are dropped."""
    numbers = count(1001)
    for length in workload.input_lengths:
        # A prompt is fresh only if it differs at its start, so the digits that change go first.
        fresh = (f"{str(number)[::-1]}. {material.fillers[length]}" for number in numbers)
        for concurrency in workload.concurrency:
            waves, reused = [], []
            for prompts in _batches(fresh, concurrency, workload.repeats + 1):
                waves.append(
                    _wave(client, [f"{prompt} Later," for prompt in prompts], workload.output_tokens)
                )
                if concurrency == 1:
                    reused.append(_wave(client, [f"{prompts[0]} Then"], _REUSE_TOKENS))
                advance()
            into.load.append(_load(length, concurrency, waves[1:], reused[1:]))
            if concurrency == 1:
                into.latency.append(_latency(length, _timings(waves[1:]), _timings(reused[1:])))
                _headline(into)
    if into.ttft_cold_s is None:
        raise RequestFailed(into.load[0].first_failure)


def _batches(prompts: Iterator[str], size: int, batches: int) -> list[list[str]]:
    return [[next(prompts) for _ in range(size)] for _ in range(batches)]


def _wave(client: Client, prompts: list[str], output_tokens: int) -> _Wave:
    def attempt(prompt: str) -> Timing | str:
        try:
            return client.time(prompt, output_tokens)
        except RequestFailed as error:
            return str(error)

    start = time.perf_counter()
    results = all_at_once(attempt, prompts)
    seconds = time.perf_counter() - start
    return _Wave(
        [r for r in results if isinstance(r, Timing)], [r for r in results if isinstance(r, str)], seconds
    )


def _timings(waves: Iterable[_Wave]) -> list[Timing]:
    return [timing for wave in waves for timing in wave.timings]


def spread_of(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(median(known), min(known), max(known), len(known)) if known else None


def _load(length: int, concurrency: int, waves: Sequence[_Wave], reused: Sequence[_Wave]) -> Load:
    failures = [failure for wave in (*waves, *reused) for failure in wave.failures]
    rates = (sum(timing.output_tokens for timing in wave.timings) / wave.seconds for wave in waves)
    return Load(
        length,
        concurrency,
        spread_of(rates),
        spread_of(timing.first_token_s for timing in _timings(waves)),
        requests=concurrency * len(waves) + len(reused),
        failed=len(failures),
        first_failure=next(iter(failures), None),
    )


def _latency(length: int, cold: Sequence[Timing], reused: Sequence[Timing]) -> Latency:
    stray = max((timing.cached_tokens for timing in cold if timing.cached_tokens is not None), default=None)
    hit = min((timing.cached_tokens for timing in reused if timing.cached_tokens is not None), default=None)
    return Latency(
        length,
        ttft_cold_s=spread_of(timing.first_token_s for timing in cold),
        ttft_cached_s=spread_of(timing.first_token_s for timing in reused),
        inter_token_s=spread_of(timing.inter_token_s for timing in cold),
        total_s=spread_of(timing.total_s for timing in cold),
        cold_cached_tokens=stray,
        reused_cached_tokens=hit,
        reuse_confirmed=None if stray is None or hit is None else stray <= _SHARED_BY_CHANCE < hit,
    )


def _headline(outcome: Outcome) -> None:
    latency = outcome.latency[-1]
    if latency.ttft_cold_s:
        for name in ("ttft_cold_s", "ttft_cached_s", "inter_token_s", "total_s"):
            spread = getattr(latency, name)
            setattr(outcome, name, spread and spread.median)
