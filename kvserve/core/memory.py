"""Predicted memory. Exact terms are numbers; measured terms are spans."""

from dataclasses import dataclass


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


@dataclass(frozen=True)
class Memory:
    """For the fullest GPU, or for host RAM where no GPU is used. None is unknown."""

    weights: Span | None = None
    overhead: Span | None = None
    """All else that must fit in the budget: activations, graphs, the CUDA context."""
    budget_bytes: int | None = None
    kv_bytes: int | None = None
    """What the engine will allocate for cache and recurrent state."""
    kv_needed_bytes: int | None = None
    """The least allocation that holds `concurrency` requests of `context` tokens."""
    kv_is_fixed: bool = False
    """The engine allocates `kv_bytes` whatever is free, rather than filling the budget."""
    capacity_tokens: int | None = None
    """The figure that the engine will report."""
    bytes_per_token: float | None = None
    """What one more token of a long request costs."""
    host_bytes: int = 0
    """Host RAM that a GPU run takes as well: offloaded prefixes, layers left on the CPU."""

    @property
    def required(self) -> Span | None:
        cache = self.kv_bytes if self.kv_is_fixed else self.kv_needed_bytes
        if self.weights is None or self.overhead is None or cache is None:
            return None
        return self.weights + self.overhead + cache

    @property
    def cache_too_small(self) -> bool:
        """A cache of fixed size cannot hold the requests, however much memory is free."""
        if not self.kv_is_fixed or self.kv_bytes is None or self.kv_needed_bytes is None:
            return False
        return self.kv_needed_bytes > self.kv_bytes

    @property
    def fits(self) -> bool | None:
        if self.cache_too_small:
            return False
        if self.budget_bytes is None:
            return None
        required = self.required
        if required is None:
            # The terms that are known may be too much already.
            known = sum(term.low for term in (self.weights, self.overhead) if term)
            return False if known + (self.kv_needed_bytes or 0) > self.budget_bytes else None
        if required.high <= self.budget_bytes:
            return True
        return False if required.low > self.budget_bytes else None

    @property
    def is_tight(self) -> bool:
        """Every term is known, and their span straddles the budget."""
        return self.fits is None and self.required is not None and self.budget_bytes is not None
