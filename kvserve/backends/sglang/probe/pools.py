"""What SGLang's own sizing makes of each amount of memory. The result is `answer.Pools`."""

import gc
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.runtime_context import get_context, get_schedule

from kvserve.backends.shared.probing.described_gpu import GPU, storages_of
from kvserve.backends.shared.probing.replies import Json
from kvserve.backends.shared.probing.stand_ins import constant

_VAST = 2**52
"""A pool of so many bytes tells those of one token to ten digits."""
_FEW_SLOTS, _MANY_SLOTS = 2**12, 2**20
_WIDEST_STEP = 32
"""In slots. Beside a draft, SGLang adds those of a whole request at a time."""


class Pool(NamedTuple):
    tokens: int = 0
    sliding: int = 0
    slots: int = 0


def _leave(room: int, slots: int | None = None) -> None:
    """SGLang subtracts a share of the memory before loading, so that is given as 0. kvserve applies caps."""
    kv_cache_configurator.get_available_gpu_memory = constant(room / 2**30)
    get_context().override("probe", max_total_tokens=None, max_mamba_cache_size=slots)


def _least(room: int, within: float, holds: Callable[[int], bool]) -> int:
    rooms = range(max(0, room - round(within)), room)
    return rooms.start + bisect_left(rooms, True, key=holds)


def measure_pools(scheduler: Any, asked: int) -> Json:
    runner, draft = scheduler.tp_worker.model_runner, scheduler.draft_worker
    runner.init_kv_cache_configurator(draft and draft.draft_parallel_layout)
    sizer = runner.kv_cache_configurator
    kv_cache_configurator.logger.disabled = True
    gc.freeze()  # each sizing begins with a collection

    def pool_in(room: int, slots: int | None = None) -> Pool:
        _leave(room, slots)
        try:
            sized = sizer._resolve_memory_pool_config(0)
        except (ValueError, RuntimeError, AssertionError, ZeroDivisionError):
            if room >= _VAST:
                raise
            return Pool()
        config = sized[0] if isinstance(sized, tuple) else sized
        slots = get_schedule().max_mamba_cache_size
        return Pool(config.max_total_num_tokens, config.swa_max_total_num_tokens or 0, slots or 0)

    floor = _least(_VAST, _VAST, lambda room: pool_in(room).tokens > 0)
    has_slots = pool_in(floor).slots > 0
    small, large = (pool_in(room, _FEW_SLOTS if has_slots else None) for room in (_VAST, 2 * _VAST))
    token, state = _VAST / (large.tokens - small.tokens), 0
    if has_slots:
        crowded = pool_in(_VAST, _MANY_SLOTS)
        state = round((small.tokens - crowded.tokens) * token / (crowded.slots - small.slots))

    def split_of(room: int) -> tuple[int, int, int, float]:
        pool = pool_in(room)
        reach = _WIDEST_STEP * state
        opens = _least(room, reach, lambda less: pool_in(less).slots == pool.slots)
        closes = _least(room + reach, reach, lambda more: pool_in(more).slots > pool.slots)
        filled = _least(room, token * runner.page_size + 1, lambda less: pool_in(less) == pool)
        return pool.slots, opens, closes, filled - pool.tokens * token

    rooms = [floor, *(GPU.total_memory >> halvings for halvings in range(5) if has_slots), asked]
    splits = {split[0]: split for split in map(split_of, (room for room in rooms if room >= floor))}
    return {
        "token": token,
        "state": state,
        "slots_per_request": sizer._calculate_mamba_ratio() if has_slots else 0,
        "window": runner.sliding_window_size if large.sliding else None,
        "sliding_ratio": round((large.sliding - small.sliding) / (large.tokens - small.tokens), 6),
        "fewest_tokens": 0 if has_slots else pool_in(floor).tokens,
        "splits": sorted(splits.values()),
    }


def allocate_pools(scheduler: Any, allocate: Callable[[Any], None]) -> float:
    """In a whole GPU, since the fit is kvserve's to judge. Gives the bytes per token beyond that room."""
    runner = scheduler.tp_worker.model_runner
    runner.pre_model_load_memory = 0
    _leave(GPU.total_memory)
    gc.freeze()
    allocate(scheduler)
    gc.collect()
    made = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    taken = sum(storages_of(made).values()) - runner.req_to_token_pool.req_to_token.nbytes
    return max(0.0, float((taken - GPU.total_memory) / runner.max_total_num_tokens))
