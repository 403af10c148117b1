"""The pages of DeepSeek-V4, which differ in size and are packed side by side into one block of the pool.

After models/deepseek_v4/ and _get_packed_kv_cache_groups in v1/core/kv_cache_planning.py, and its forerunners
in kv_cache_utils.py.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from operator import or_
from typing import NamedTuple

from kvserve.backends.vllm import history
from kvserve.core.releases import Release
from kvserve.core.units import ceil_div, round_up
from kvserve.model.description import INDEXED_COMPRESSION, Attention, Layer

BLOCK = 256
_WINDOW_BLOCK, _LIGHT_STATE_BLOCK, _HEAVY_STATE_BLOCK = 64, 4, 8
_ENTRY_BYTES = 584
_PAGE_ALIGNMENT = 576
_KEY_AND_SCORE_BYTES = 8


class Table(NamedTuple):
    """What the pages of one group have in common."""

    block: int
    window: int | None = None


def _pages(attention: Attention) -> Iterator[tuple[Table, int]]:
    yield Table(_WINDOW_BLOCK, attention.window), _WINDOW_BLOCK * _ENTRY_BYTES
    if not (ratio := attention.compression):
        return
    # Tokens wait in float32 until they are pooled. The light compression pools overlapping spans.
    overlap, block = (2, _LIGHT_STATE_BLOCK) if ratio == INDEXED_COMPRESSION else (1, _HEAVY_STATE_BLOCK)
    caches = {attention.head_dim: _ENTRY_BYTES}
    if index := attention.index_head_dim:
        caches[index] = index + 4 * ceil_div(index, 128)
    for width, entry in caches.items():
        yield Table(BLOCK), ceil_div(BLOCK, ratio) * entry
        yield Table(block, overlap * ratio), block * overlap * width * _KEY_AND_SCORE_BYTES


class Packing(NamedTuple):
    block_bytes: int
    """On the fullest stage."""
    checked_bytes: int
    groups: list[tuple[Table, int, Fraction | int]]
    """How many groups each kind of page forms, and what their blocks count for in the reported capacity."""


def _owners(layers: Sequence[Layer], release: Release) -> dict[Table, dict[int, list[int]]]:
    """The layers that have a page of each kind and size."""
    pages = [
        (at, table, round_up(size, _PAGE_ALIGNMENT))
        for at, layer in enumerate(layers)
        for table, size in (_pages(layer.cache) if layer.cache else ())
    ]
    # Earlier releases pad every page to the size of a page of the history.
    slots = {
        size for _, table, size in pages if not table.window and release not in history.PAGES_SIDE_BY_SIDE
    }
    owners: dict[Table, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, table, size in pages:
        owners[table][min((slot for slot in slots if slot >= size), default=size)].append(at)
    return owners


def _bytes(pages: Counter[int]) -> int:
    return sum(size * count for size, count in pages.items())


def packed(layers: Sequence[Layer], stages: Sequence[range], release: Release) -> Packing:
    owners = _owners(layers, release)
    # Only a kind that has as many pages of each size is split, into groups that need the least padding.
    lengths = {table: {len(each) for each in sizes.values()} for table, sizes in owners.items()}
    repeats = {table: max(each) for table, each in lengths.items() if len(each) == 1}
    least = max((count for table, count in repeats.items() if len(owners[table]) > 1), default=1)
    widths = range(max(repeats.values(), default=1), least - 1, -1)
    width = min(widths, key=lambda each: sum(-count % each for count in repeats.values()))
    counts = {table: ceil_div(repeats.get(table, 1), width) for table in owners}
    block = checked = 0
    for stage in stages:
        groups = [
            Counter(size for size, each in owners[table].items() for at in each[first::count] if at in stage)
            for table, count in counts.items()
            for first in range(count)
        ]
        slots = reduce(or_, groups)
        # A row has a page of the history of each size.
        rows = sum(slots.keys() & owners.get(Table(BLOCK), slots).keys()) * max(slots.values(), default=0)
        shared = _bytes(slots) if release in history.SLOTS_BY_PAGE_SIZE else rows
        block = max(block, *(map(_bytes, groups) if release in history.PAGES_SIDE_BY_SIDE else [shared]))
        checked = max(checked, 0 if release in history.CHECKS_PACKED_BLOCKS else rows)
    # Earlier releases report a capacity as if each group's blocks held only its own pages.
    own = {
        table: sum(size for size, each in sizes.items() for at in each if at in stages[0])
        for table, sizes in owners.items()
    }
    unit = own.get(Table(BLOCK)) if release not in history.PAGES_SIDE_BY_SIDE else None
    weights = {table: Fraction(own[table], unit * count) if unit else 1 for table, count in counts.items()}
    return Packing(block, checked, [(table, count, weights[table]) for table, count in counts.items()])
