"""A profile and its traffic in, the report out."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kvserve.core.units import MIB
from kvserve.planning.plan import Plan
from kvserve.tune.advice import choose, explain
from kvserve.tune.candidates import Candidate, Figures, Search, judge
from kvserve.tune.curve import best_hit_rate
from kvserve.tune.policies import cache_of
from kvserve.tune.policies.contract import Cache, NotModelled
from kvserve.tune.traffic import Progress, Traffic, quiet

SCHEMA_VERSION = 1
_SIZES_PER_DOUBLING = 4
_CONTEXTS_SHOWN = 7


@dataclass(frozen=True)
class Curve:
    points: dict[int, float]
    """The hit rate by tokens of cache, on the GPU and in host RAM."""
    ceiling: float
    """Of the requests that the present context serves."""
    present: tuple[int, float]


@dataclass(frozen=True)
class Replay:
    requests: int
    hit_rate: float
    preemptions: int | None
    predicted_hit_rate: float | None
    predicted_preemptions: int | None


@dataclass
class Tuning:
    backend: str
    traffic: Traffic
    current: Figures
    clients: int | None = None
    """Requests at once in the simulation. None where there was none."""
    best_hit_rate: float | None = None
    candidates: list[Candidate] = field(default_factory=list)
    recommended: Candidate | None = None
    advice: str = ""
    curve: Curve | None = None
    replay: Replay | None = None
    notes: list[str] = field(default_factory=list)

    def contexts(self) -> dict[int, float]:
        """The share of requests that each context would refuse, up to one that serves them all."""
        longest = self.traffic.lengths["total"]["max"]
        if not longest:
            return {}
        top = (longest - 1).bit_length()
        sizes = (1 << power for power in range(max(min(8, top), top + 1 - _CONTEXTS_SHOWN), top + 1))
        return {size: self.traffic.refused(size) or 0 for size in sizes}

    def as_json(self) -> dict[str, Any]:
        def described(candidate: Candidate) -> dict[str, object]:
            figures = candidate.figures if candidate.changes else self.current
            return {"set": dict(candidate.changes), **asdict(figures)}

        points = self.curve.points.items() if self.curve else ()
        return {
            "schema_version": SCHEMA_VERSION,
            "backend": self.backend,
            "requests": self.traffic.count,
            "clients": self.clients,
            "lengths": self.traffic.lengths,
            "lengths_are_bounds": self.traffic.are_bounds,
            "contexts": [{"context": size, "refused": share} for size, share in self.contexts().items()],
            "best_hit_rate": self.best_hit_rate,
            "current": asdict(self.current),
            "candidates": list(map(described, self.candidates)),
            "recommended": self.recommended and described(self.recommended),
            "advice": self.advice,
            "curve": [{"tokens": size, "hit_rate": rate} for size, rate in points] or None,
            "replay": self.replay and asdict(self.replay),
            "notes": self.notes,
        }


def tune(
    plan: Plan,
    traffic: Traffic,
    *,
    clients: int | None = None,
    least_bits: int = 16,
    measured: Figures | None = None,
    progress: Progress = quiet,
) -> Tuning:
    """No precision below `least_bits`, or below the profile's own, is recommended."""
    clients, notes = clients or plan.settings.concurrency, list(traffic.notes)
    progress("simulating", 0)
    present = judge({}, plan, traffic, clients)
    has_hit_rate = present.figures.hit_rate is not None
    running = clients if present.figures.preemptions else None
    others = Search(plan, traffic).candidates(has_hit_rate=traffic.has_prefixes, running=running)
    tuning = Tuning(plan.backend.name, traffic, measured or present.figures, notes=notes)
    for done, (changes, other) in enumerate(others, 1):
        progress("simulating", done / (len(others) + 2))
        tuning.candidates.append(judge(changes, other, traffic, clients))
    if not any(each.figures.hit_rate is not None for each in (present, *tuning.candidates)):
        useful = (
            each for each in tuning.candidates if {"kv_cache.offload", "concurrency"}.isdisjoint(each.changes)
        )
        tuning.candidates = list(useful)
    if measured:
        present = replace(present, figures=replace(present.figures, refused=measured.refused))
    everything = [present, *tuning.candidates]
    allowed = [each for each in everything if each.bits >= min(least_bits, present.bits)]
    tuning.recommended = choose(allowed, traffic.count)
    tuning.advice = explain(tuning.current, tuning.recommended, everything, traffic.count)
    if not plan.ok:
        notes.append(f"The profile fails its check: {plan.errors[0].message}")
    if not traffic.has_prefixes:
        if not measured:
            notes.append("This trace has no hashes or prompts, so it tells lengths but no hit rate.")
        return tuning
    tuning.best_hit_rate = best_hit_rate(traffic.requests)
    try:
        cache = cache_of(plan)
    except NotModelled as reason:
        notes.append(f"The hit rate is unknown: {reason}.")
        return tuning
    tuning.clients = clients if cache.serves_many else 1
    notes += _limits(plan, cache, clients, everything)
    if has_hit_rate:
        progress("drawing the curve", (len(others) + 1) / (len(others) + 2))
        tuning.curve = _curve(cache, traffic, present.figures.hit_rate or 0)
    return tuning


def _limits(plan: Plan, cache: Cache, clients: int, candidates: list[Candidate]) -> list[str]:
    limits = {
        f"{plan.backend.title} is simulated with one request at a time.": clients > 1
        and not cache.serves_many,
        "Hit rates with kv_cache.offload are estimates: this engine's host tier is taken as least recently "
        "used, and was not compared with a real one.": not all(each.is_proved for each in candidates),
        "That machine's RAM is not known: see that it has room for kv_cache.offload.": (
            plan.facts.machine.free_ram_bytes is None
            and any("kv_cache.offload" in each.changes for each in candidates)
        ),
        "A hit rate is of the requests that are served, so it can fall as the context grows.": any(
            each.figures.refused for each in candidates
        ),
    }
    return [text for text, holds in limits.items() if holds]


def _curve(cache: Cache, traffic: Traffic, hit_rate: float) -> Curve:
    served = cache.served(traffic.requests)
    ceiling = best_hit_rate(served)
    # A cache that holds every request whole evicts nothing, whatever its policy.
    enough = sum(request.total for request in served)
    reach = cache.reach if cache.reach < MIB * MIB else max(cache.tokens, enough)
    smallest, largest = min(max(request.total for request in served), reach), max(enough, reach)
    steps = range((largest // smallest).bit_length() * _SIZES_PER_DOUBLING + 1)
    sizes = {min(largest, round(smallest * 2 ** (step / _SIZES_PER_DOUBLING))) for step in steps}
    return Curve(cache.curve(served, sorted(sizes)), ceiling, (reach, hit_rate))
