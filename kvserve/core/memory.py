"""Predicted memory, as named parts. Exact terms are numbers; measured terms are spans."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from kvserve.core.observation import Buffers
from kvserve.core.units import format_size

_BOUNDLESS = 2**60


@dataclass(frozen=True)
class Span:
    low: int
    likely: int
    high: int

    @classmethod
    def exactly(cls, size: float) -> "Span":
        return cls(round(size), round(size), round(size))

    @classmethod
    def around(cls, size: float, share: float) -> "Span":
        return cls(round(size * (1 - share)), round(size), round(size * (1 + share)))

    def __add__(self, other: "Span | int") -> "Span":
        other = Span.exactly(other) if isinstance(other, int) else other
        return Span(self.low + other.low, self.likely + other.likely, self.high + other.high)

    def __mul__(self, factor: float) -> "Span":
        return Span(round(self.low * factor), round(self.likely * factor), round(self.high * factor))


class Place(StrEnum):
    GPU = "gpu"
    HOST = "host"


class Role(StrEnum):
    WEIGHTS = "weights"
    CACHE = "cache"
    """Keys, values and recurrent state."""
    OVERHEAD = "overhead"
    """All else that must fit: activations, graphs, the CUDA context."""
    UNSIZED = "unsized"
    """What a passed flag takes, of which kvserve knows no more than that."""


class Basis(StrEnum):
    """The best evidence behind the figures."""

    FORMULA = "formula"
    ENGINE = "engine"
    MEASURED = "measured"


class Outcome(StrEnum):
    """What earlier starts say of the fit. It outranks the ranges."""

    STARTED = "started"
    DOUBTFUL = "doubtful"
    """A somewhat longer context ran out of memory, by an unknown amount."""
    RAN_OUT = "ran out"


class Unlogged(NamedTuple):
    """The most that a server takes beyond the sizes in its log."""

    when_ready: int
    more_when_busy: int


class Part(NamedTuple):
    name: str
    role: Role
    place: Place
    size: Span | None
    """None is unknown."""

    def __repr__(self) -> str:
        return f"<Part {self.name} on the {self.place}: {_shown(self.bytes)}>"

    @property
    def bytes(self) -> int | None:
        return self.size.likely if self.size else None


def _shown(size: int | None) -> str:
    return "unknown" if size is None else format_size(size)


@dataclass(frozen=True)
class Memory:
    """The parts on the fullest GPU, and those on the host. The figures are those of `place`."""

    parts: tuple[Part, ...] = ()
    place: Place = Place.GPU
    """Where the model runs."""
    budget_bytes: int | None = None
    kv_needed_bytes: int | None = None
    """The least allocation that holds `concurrency` requests of `context` tokens."""
    kv_is_fixed: bool = False
    """The engine allocates `kv_bytes` whatever is free, rather than filling the budget."""
    capacity_tokens: int | None = None
    """The figure that the engine will report."""
    bytes_per_token: float | None = None
    """What one more token of a long request costs."""
    may_be_less: bool = False
    """A passed flag frees an unknown amount, so the parts are no proof that it does not fit."""
    buffers: tuple[Buffers, ...] = ()
    """What the engine will report for each GPU in use, where that is known exactly."""
    basis: Basis = Basis.FORMULA
    outcome: Outcome | None = None

    def __repr__(self) -> str:
        return (
            f"<Memory: weights {_shown(self.weights_bytes)}, cache {_shown(self.kv_bytes)}, fits={self.fits}>"
        )

    def with_part(
        self, name: str, role: Role, size: Span | int | None, place: Place | None = None
    ) -> "Memory":
        """The part is added, or takes the place of the one that has its name there."""
        part = Part(name, role, place or self.place, Span.exactly(size) if isinstance(size, int) else size)
        parts = {(each.name, each.place): each for each in (*self.parts, part)}
        return replace(self, parts=tuple(parts.values()))

    def with_weights(self, size: Span | None) -> "Memory":
        return self.with_part("weights", Role.WEIGHTS, size)

    def with_cache(self, size: int | None) -> "Memory":
        return self.with_part("cache", Role.CACHE, size)

    def with_overhead(self, size: Span | None) -> "Memory":
        return self.with_part("overhead", Role.OVERHEAD, size)

    def with_host_part(self, name: str, role: Role, size: int) -> "Memory":
        """What a server on a GPU keeps in host RAM as well."""
        return self.with_part(name, role, size, Place.HOST) if size and self.place is Place.GPU else self

    def _sizes(self, role: Role) -> list[Span | None]:
        return [part.size for part in self.parts if part.role is role and part.place is self.place]

    def _total(self, role: Role) -> Span | None:
        sizes = self._sizes(role)
        known = [size for size in sizes if size]
        return sum(known[1:], known[0]) if known and len(known) == len(sizes) else None

    @cached_property
    def weights(self) -> Span | None:
        return self._total(Role.WEIGHTS)

    @cached_property
    def overhead(self) -> Span | None:
        return self._total(Role.OVERHEAD)

    @property
    def weights_bytes(self) -> int | None:
        return self.weights.likely if self.weights else None

    @property
    def overhead_bytes(self) -> int | None:
        return self.overhead.likely if self.overhead else None

    @cached_property
    def kv_bytes(self) -> int | None:
        """What the engine will allocate for cache and recurrent state."""
        cache = self._total(Role.CACHE)
        return cache.likely if cache else None

    @property
    def host_bytes(self) -> int:
        """The likely sum of the host's parts, as far as they are known."""
        return sum(part.size.likely for part in self.parts if part.size and part.place is Place.HOST)

    @property
    def is_partly_unsized(self) -> bool:
        return self.may_be_less or bool(self._sizes(Role.UNSIZED))

    @property
    def required(self) -> Span | None:
        """Without what passed flags add or free."""
        cache = self.kv_bytes if self.kv_is_fixed else self.kv_needed_bytes
        if self.weights is None or self.overhead is None or cache is None:
            return None
        return self.weights + self.overhead + cache

    @property
    def held(self) -> Span:
        """What the running server keeps from others. A cache that is not fixed fills the budget."""
        if not self.kv_is_fixed and self.budget_bytes and not self.is_partly_unsized:
            return Span.exactly(self.budget_bytes)
        sizes = [part.size for part in self.parts if part.place is self.place]
        known = sum(filter(None, sizes), Span.exactly(0))
        return Span(
            0 if self.may_be_less else known.low, known.likely, _BOUNDLESS if None in sizes else known.high
        )

    @property
    def cache_too_small(self) -> bool:
        """A cache of fixed size cannot hold the requests, however much memory is free."""
        if self.may_be_less or not self.kv_is_fixed or self.kv_bytes is None or self.kv_needed_bytes is None:
            return False
        return self.kv_needed_bytes > self.kv_bytes

    @cached_property
    def fits(self) -> bool | None:
        if self.outcome is Outcome.DOUBTFUL:
            return False if self._parts_fit() is False else None
        return self.outcome is Outcome.STARTED if self.outcome else self._parts_fit()

    def _parts_fit(self) -> bool | None:
        if self.cache_too_small:
            return False
        if self.budget_bytes is None or self.may_be_less:
            return None
        required = self.required
        if required is None:
            # The terms that are known may be too much already.
            sizes = filter(None, (*self._sizes(Role.WEIGHTS), *self._sizes(Role.OVERHEAD)))
            known = sum(size.low for size in sizes) + (self.kv_needed_bytes or 0)
            return False if known > self.budget_bytes else None
        if required.low > self.budget_bytes:
            return False
        return True if required.high <= self.budget_bytes and not self.is_partly_unsized else None

    @property
    def is_tight(self) -> bool:
        """The span of the sized parts straddles the budget."""
        required, budget = self.required, self.budget_bytes
        if self.outcome is Outcome.DOUBTFUL:
            return self.fits is None
        if self.fits is not None or self.may_be_less or required is None or budget is None:
            return False
        return required.high > budget
