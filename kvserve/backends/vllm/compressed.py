"""The pages of DeepSeek-V4, which differ in size and are packed side by side into one block of the pool.

After models/deepseek_v4/ and _get_packed_kv_cache_groups in v1/core/kv_cache_planning.py.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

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


def packed(layers: Sequence[Layer], stages: Sequence[range]) -> tuple[int, dict[Table, int]]:
    """The bytes of a block on the fullest stage, and how many groups each kind of page forms."""
    owners: dict[Table, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, layer in enumerate(layers):
        for table, size in _pages(layer.cache) if layer.cache else ():
            owners[table][round_up(size, _PAGE_ALIGNMENT)].append(at)
    # Only a kind that has as many pages of each size is split, into groups that need the least padding.
    lengths = {table: {len(each) for each in sizes.values()} for table, sizes in owners.items()}
    repeats = {table: max(each) for table, each in lengths.items() if len(each) == 1}
    least = max((count for table, count in repeats.items() if len(owners[table]) > 1), default=1)
    widths = range(max(repeats.values(), default=1), least - 1, -1)
    width = min(widths, key=lambda each: sum(-count % each for count in repeats.values()))
    groups = {table: ceil_div(repeats.get(table, 1), width) for table in owners}
    fullest = max(
        sum(size * sum(at in stage for at in each[first::count]) for size, each in owners[table].items())
        for table, count in groups.items()
        for first in range(count)
        for stage in stages
    )
    return fullest, groups
