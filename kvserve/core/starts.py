"""What the starts of one server, with the same settings but for the context, showed of its memory."""

from dataclasses import replace

from kvserve.core.records import record
from kvserve.core.units import MIB

GPU_NOISE_BYTES = 64 * MIB
_HOST_NOISE_SHARE = 0.05


@record
class Room:
    """The free memory before a start."""

    gpus: tuple[int, ...]
    host: int

    def is_at_least(self, other: "Room") -> bool:
        """Where the model runs, and but for what comes and goes by itself."""
        if not self.gpus:
            return self.host >= other.host * (1 - _HOST_NOISE_SHARE)
        return all(own >= its - GPU_NOISE_BYTES for own, its in zip(self.gpus, other.gpus, strict=False))


@record
class Start:
    """A verified one. The sizes are those of the fullest GPU, or of the host, and None was not reported."""

    context: int
    room: Room
    capacity_tokens: int
    weights_bytes: int | None = None
    kv_bytes: int | None = None
    working_bytes: int | None = None
    process_bytes: int | None = None
    """All that the driver counted for its processes."""

    def __post_init__(self) -> None:
        if min(self.context, self.capacity_tokens) < 1:
            raise ValueError("a start holds at least one token")


@record
class Shortage:
    """A start that the engine gave up for lack of memory."""

    context: int
    room: Room
    words: str
    is_beside_cache: bool = False
    """The cache had filled its share, and what comes on top found no room."""
    longest: int | None = None
    """The context that the engine thought would fit."""


@record
class History:
    starts: tuple[Start, ...] = ()
    shortage: Shortage | None = None
    reaches_further: bool = True
    """False once a context that they led to has failed."""

    def with_start(self, start: Start) -> "History":
        """The first one stays, so that each new start does not lead to a slightly longer context."""
        others = [each for each in self.starts if each.context != start.context]
        first = [each if each in others else start for each in self.starts[:1]]
        later = [each for each in (*others, start) if each not in first]
        return replace(self, starts=(*first, *later[-2:]))

    def without_shortage_up_to(self, context: int) -> "History":
        return self if self.shortage and self.shortage.context > context else replace(self, shortage=None)

    def has_started(self, context: int, room: Room) -> bool:
        """At this context or a longer one, and with no more memory."""
        return any(each.context >= context and room.is_at_least(each.room) for each in self.starts)
