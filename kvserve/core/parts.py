"""The parts of memory as people are shown them."""

from collections.abc import Iterable
from typing import NamedTuple

from kvserve.core.memory import Memory, Place, Role
from kvserve.core.units import format_size


class Sized(NamedTuple):
    name: str
    role: Role | None
    size: int


def known_parts(memory: Memory, place: Place) -> list[Sized]:
    """The likely sizes: weights, caches, then overhead. A cache that has no room is shown as it is needed."""
    parts = [
        Sized(part.name, part.role, part.size.likely)
        for part in memory.parts
        if part.place is place and part.size and part.size.likely
    ]
    if place is memory.place and memory.fits is False and not memory.kv_is_fixed and memory.kv_needed_bytes:
        parts = [part for part in parts if part.role is not Role.CACHE]
        parts.append(Sized("cache", Role.CACHE, memory.kv_needed_bytes))
    return [part for role in Role for part in parts if part.role is role]


def describe_parts(parts: Iterable[Sized]) -> str:
    return " + ".join(f"{part.name} {format_size(part.size)}" for part in parts)
