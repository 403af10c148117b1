"""llama-server's slots, and its prompt cache in host RAM (tools/server/server-slot-sched.cpp).

Both hold whole prompts with their answers, and share no prefix between two of them.
"""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

from kvserve.backends.llamacpp import history, layout
from kvserve.core.releases import Change
from kvserve.core.units import MIB, round_up
from kvserve.planning.plan import Plan
from kvserve.tune.policies.contract import Cache, Outcome
from kvserve.tune.prefixes import Request, Segment

REWORKED_SCHEDULER = Change("1.0.0", evidence="server-slot-sched.cpp in 1.0; runs of b9222")

_CELL_HEADER_BYTES = 12
"""A saved cell's position, its number of sequences, and its sequence."""
_USUAL_SIMILARITY = 0.1
_LEAST_KEPT_OF_SLOT, _LEAST_KEPT_OF_SAVED = 0.5, 0.25
_CURVE_POINTS = 10


@dataclass(frozen=True, kw_only=True)
class LlamaCache(Cache):
    serves_many = False

    slots: int
    shares_pool: bool
    is_reworked: bool = False
    saves_idle_slots: bool = True
    is_tried_out: bool = False
    """`up` has used a slot. That shifts the order of the others, and a full pool empties them by number."""
    similarity: float = _USUAL_SIMILARITY

    @property
    def reach(self) -> int:
        return self.tokens + self.host_tokens

    @property
    def is_proved(self) -> bool:
        return True

    def served(self, requests: Sequence[Request]) -> list[Request]:
        """An answer ends where the context does."""
        context = self.context
        return [
            each if each.total <= context else each._replace(output=context - each.prompt)
            for each in requests
            if each.prompt < context
        ]

    def simulate(self, served: Sequence[Request], clients: int) -> Outcome:
        server = _Server(self)
        return Outcome([server.answer(request) if self.reuses else 0 for request in served], 0)

    def curve(self, served: Sequence[Request], sizes: Sequence[int]) -> dict[int, float]:
        """Its policy is far from least recently used, so each size of the prompt cache is simulated."""
        larger = [size for size in sizes if size > self.tokens]
        chosen = sorted({self.tokens, *larger[:: -max(1, len(larger) // _CURVE_POINTS)]})
        return {
            size: replace(self, host_tokens=size - self.tokens, reuses=True)
            .simulate(served, 1)
            .hit_rate(served)
            for size in chosen
        }


def cache_of(plan: Plan, capacity: int) -> LlamaCache:
    request, settings, server = plan.decision.request, plan.settings, plan.decision.resolved
    token_bytes = round(sum(layout.cell_bytes(server, settings))) + _CELL_HEADER_BYTES
    ram = settings.offload_bytes
    is_held_to_context = server.is_overbooked and server.release in history.LIMIT_FOR_EACH_SLOT
    each = settings.context if is_held_to_context else capacity // (1 if server.shares_pool else server.slots)
    idle_flag, similarity = request.passed.last("--cache-idle-slots"), _USUAL_SIMILARITY
    has_idle_flag = "--cache-idle-slots" in plan.backend.grammar(request.engine)
    with suppress(ValueError):
        similarity = float(request.passed.value("--slot-prompt-similarity") or "")
    return LlamaCache(
        tokens=capacity,
        context=min(each, max(settings.context, request.context_limit or each)),
        host_tokens=sys.maxsize if ram is None else round_up(ram, MIB) // token_bytes,
        reuses=settings.prefix_caching,
        slots=server.slots,
        shares_pool=server.shares_pool,
        is_reworked=server.release in REWORKED_SCHEDULER,
        saves_idle_slots=has_idle_flag and not (idle_flag and idle_flag.is_negated),
        similarity=similarity,
        is_tried_out=True,
    )


class _Held(NamedTuple):
    request: Request
    length: int
    """With its answer, less the last token, which is never computed."""
    number: int


_EMPTY = _Held(Request(0, 0), 0, -1)


class _PromptCache:
    """Oldest out first. Entries are indexed by segment, so that a search meets only related prompts."""

    def __init__(self, tokens: int, least_entries: int) -> None:
        self._free = self._size = tokens
        self._least, self._clock = least_entries, count()
        self._entries: OrderedDict[int, _Held] = OrderedDict()
        self._through: defaultdict[Segment, dict[int, int]] = defaultdict(dict)
        """The entries that hold a segment, each with the time at which it was saved."""
        self._unanswered: dict[Segment, _Held] = {}
        """Entries that end with their prompt. Only those can be the start of another."""

    def save(self, held: _Held) -> None:
        path, is_unanswered = held.request.path, held.length == held.request.prompt
        if not held.length or held.number in self._entries or (is_unanswered and self._through[path[-1]]):
            return
        if held.length > self._size and not self._least:
            return
        for segment in path:
            if segment in self._unanswered:
                self._remove(self._unanswered[segment])
        self._entries[held.number], now = held, next(self._clock)
        self._free -= held.length
        for segment in path:
            self._through[segment][held.number] = now
        if is_unanswered:
            self._unanswered[path[-1]] = held
        if not self._least:
            self.trim()

    def trim(self) -> None:
        while self._free < 0 and len(self._entries) > self._least:
            self._remove(next(iter(self._entries.values())))

    def _remove(self, held: _Held) -> None:
        del self._entries[held.number]
        self._free += held.length
        for segment in held.request.path:
            del self._through[segment][held.number]
        if held.length == held.request.prompt:
            del self._unanswered[held.request.path[-1]]

    def trade(self, held: _Held, request: Request, room: int) -> _Held:
        """From old to new, an entry wins if it beats the best so far in both of its shares.

        It moves to the slot. If the pool has no room for it, it stays, and the slot loses what it held.
        """
        best, shared, since = held, request.shares_with(held.request), -1
        kept = shared / held.length if held.length else -1
        while shared < request.prompt:
            for number, saved in self._through[request.segment_at(shared + 1)].items():
                entry = self._entries[number]
                common = request.shares_with(entry.request) if saved > since else 0
                if kept < common / entry.length >= _LEAST_KEPT_OF_SAVED:
                    best, shared, kept, since = entry, common, common / entry.length, saved
                    break
            else:
                break
        if best is not held:
            if best.length > room:
                return _EMPTY
            self._remove(best)
        return best


class _Server:
    def __init__(self, cache: LlamaCache) -> None:
        self._cache, self._clock = cache, count()
        self._slots, self._used = [_EMPTY] * cache.slots, [-1] * cache.slots
        if cache.is_tried_out:
            self._used[0 if cache.is_reworked else -1] = next(self._clock)
        self._ram = _PromptCache(cache.host_tokens, least_entries=0 if cache.is_reworked else 1)

    def _choose(self, request: Request) -> tuple[int, bool]:
        """A slot, and whether it trades its prompt with the prompt cache first."""
        slots, used, cache = self._slots, self._used, self._cache
        shared = [request.shares_with(held.request) for held in slots]
        if cache.similarity and (most := max(shared)) / request.prompt > cache.similarity:
            at = shared.index(most)
            return at, most / slots[at].length < _LEAST_KEPT_OF_SLOT
        if cache.is_reworked:
            return min(range(cache.slots), key=lambda at: (slots[at].length > 0, used[at])), True
        return min(reversed(range(cache.slots)), key=used.__getitem__), True

    def answer(self, request: Request) -> int:
        cache, slots, ram = self._cache, self._slots, self._ram
        at, trades = self._choose(request)
        if trades and cache.host_tokens:
            ram.save(slots[at])
            others = sum(each.length for each in slots) - slots[at].length if cache.shares_pool else 0
            slots[at] = ram.trade(slots[at], request, cache.tokens - others)
            ram.trim()
        cached = min(request.shares_with(slots[at].request), request.prompt - 1)
        self._used[at] = now = next(self._clock)
        slots[at] = _Held(request, max(request.prompt, request.total - 1), now)
        saves = cache.host_tokens and cache.saves_idle_slots and (cache.shares_pool or cache.is_reworked)
        for idle, held in enumerate(slots):
            if idle == at or not held.length:
                continue
            if saves:
                ram.save(held)
                ram.trim()
            if cache.shares_pool and (saves or sum(each.length for each in slots) > cache.tokens):
                slots[idle] = _EMPTY
        return cached
