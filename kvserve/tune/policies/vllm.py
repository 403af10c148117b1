"""vLLM's block pool and scheduler (v1/core/block_pool.py and v1/core/sched/scheduler.py).

A block belongs to the segment in which it ends. The clock counts the scheduler's steps, and jumps from one
admission, end or preemption to the next.
"""

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from kvserve.backends.vllm import history
from kvserve.core.units import ceil_div
from kvserve.planning.plan import Plan
from kvserve.tune.policies.contract import Cache, HostTier, NotModelled, Outcome, host_tokens
from kvserve.tune.prefixes import Request, Segment


@dataclass(frozen=True, kw_only=True)
class VllmCache(Cache):
    block: int
    batch_tokens: int
    batch_requests: int
    reuses_empty_blocks: bool = True
    """A block that holds no prefix is taken before any that does."""

    def simulate(self, served: Sequence[Request], clients: int) -> Outcome:
        return _Scheduler(self, len(served)).run(served, clients)


def cache_of(plan: Plan, capacity: int) -> VllmCache:
    request, settings, run = plan.decision.request, plan.settings, plan.decision.resolved
    if request.passed.last("--kv-transfer-config", "--scheduler-cls"):
        raise NotModelled("args give vLLM a connector or a scheduler of its own")
    block, batch = settings.block_size or run.base_block, run.batch(settings.context)
    all_bytes = (plan.memory.kv_bytes or 0) * max(1, len(request.gpus))
    return VllmCache(
        # It reports whole requests' worth of blocks, and keeps one block back as a placeholder.
        tokens=(round(capacity * ceil_div(settings.context, block) / settings.context) - 1) * block,
        context=settings.context,
        host_tokens=host_tokens(settings.offload_bytes, capacity, all_bytes),
        reuses=settings.prefix_caching,
        block=block,
        batch_tokens=batch.tokens,
        batch_requests=batch.requests,
        reuses_empty_blocks=request.release in history.EMPTY_BLOCKS_REUSED_FIRST,
    )


class _Pool:
    def __init__(self, blocks: int) -> None:
        self.free = self._empty = blocks
        self.users: dict[Segment, int] = {}
        self.idle: OrderedDict[Segment, int] = OrderedDict()
        """The first blocks of segments that no request uses, in the order of eviction."""

    def take(self, blocks: int) -> None:
        self.free -= blocks
        self._empty -= blocks
        while self._empty < 0:
            oldest, held = next(iter(self.idle.items()))
            self.idle[oldest] = left = max(0, held + self._empty)
            self._empty += held - left
            if not left:
                del self.idle[oldest]

    def give(self, blocks: int, segment: Segment | None = None) -> None:
        """Those of no segment are the first to be taken again."""
        self.free += blocks
        if segment and blocks:
            self.idle[segment] = blocks
        else:
            self._empty += blocks


@dataclass(eq=False, slots=True)
class _Sequence:
    index: int
    request: Request
    path: list[Segment]
    length: int
    """The tokens that its prefill computes. After a preemption those include its output so far."""
    ready: int = 0
    """The step in which that prefill ends."""
    last: int = 0
    """The step of its last token."""


class _Scheduler:
    def __init__(self, cache: VllmCache, count: int) -> None:
        self._cache, self._block, self._pool = cache, cache.block, _Pool(cache.tokens // cache.block)
        self._host = HostTier(cache.host_tokens) if cache.host_tokens else None
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._cached, self._preemptions = [-1] * count, 0
        self._now = self._held = 0
        """The step, and the blocks of the running requests, with a shared one counted for each."""
        self._open, self._budget = 0, cache.batch_tokens
        """The first step with room for another prefill, and that room."""

    def run(self, requests: Sequence[Request], clients: int) -> Outcome:
        waiting, running, sent = self._waiting, self._running, 0
        while sent < len(requests) or waiting or running:
            while sent < len(requests) and len(waiting) + len(running) < clients:
                request = requests[sent]
                path = list(request.path) if self._cache.reuses else [Segment(0, request.prompt)]
                waiting.append(_Sequence(sent, request, path, request.prompt))
                sent += 1
            while waiting and (self._open <= self._now or not running) and self._admit(waiting[0]):
                running.append(waiting.popleft())
            step = min([each.last for each in running])
            if waiting and self._now < self._open <= step:
                self._advance(self._open)
            elif self._advance(step):
                for each in [each for each in running if each.last == step]:
                    self._release(each)
                self._advance(step + 1)
        return Outcome(self._cached, self._preemptions)

    def _admit(self, sequence: _Sequence) -> bool:
        """Only if its whole prompt fits."""
        pool, block, cache, running = self._pool, self._block, self._cache, len(self._running)
        shared = idle = 0
        for segment in sequence.path:
            if segment in pool.users:
                shared = segment.end // block
            else:
                idle += pool.idle.get(segment, 0)
        blocks = ceil_div(sequence.length, block)
        if blocks - shared > pool.free or running >= cache.batch_requests:
            return False
        for segment in sequence.path:
            pool.idle.pop(segment, None)
            pool.users[segment] = pool.users.get(segment, 0) + 1
        pool.free -= idle
        pool.take(blocks - shared - idle)
        self._held += blocks
        hit = min(shared + idle, (sequence.length - 1) // block) * block if cache.reuses else 0
        if self._cached[sequence.index] < 0:
            hit = max(hit, self._host.use(sequence.request) // block * block if self._host else 0)
            self._cached[sequence.index] = hit
        each_step = max(1, cache.batch_tokens - running)
        room = (self._budget if self._open == self._now else each_step) - (sequence.length - hit)
        sequence.ready = self._now + max(0, ceil_div(-room, each_step))
        room += (sequence.ready - self._now) * each_step
        self._open, self._budget = (sequence.ready, room) if room else (sequence.ready + 1, each_step)
        sequence.last = sequence.ready + max(0, sequence.request.total - 1 - sequence.length)
        return True

    def _blocks_at(self, step: int) -> int:
        block = self._block
        return -sum(
            [
                -(each.length + step - each.ready if step > each.ready else each.length) // block
                for each in self._running
            ]
        )

    def _advance(self, step: int) -> bool:
        """Decode up to that step. False if the pool runs out first, and the newest request is preempted."""
        most, needed = self._held + self._pool.free, self._blocks_at(step)
        fits = needed <= most
        if not fits:
            step = bisect_left(range(step), True, self._now, key=lambda at: self._blocks_at(at) > most) - 1
            needed = self._blocks_at(step)
        self._pool.take(needed - self._held)
        self._now, self._held = step, needed
        if not fits:
            victim = self._running[-1]
            self._release(victim)
            victim.length += max(0, step - victim.ready + 1)
            self._waiting.appendleft(victim)
            self._preemptions += 1
            self._open, self._budget = step + 2, max(1, self._cache.batch_tokens - len(self._running))
        return fits

    def _release(self, sequence: _Sequence) -> None:
        """Last block first, so that a prefix outlives what follows it."""
        pool, block, path = self._pool, self._block, sequence.path
        length = sequence.length + max(0, self._now - sequence.ready)
        self._running.remove(sequence)
        self._held -= ceil_div(length, block)
        pool.give(int(length % block > 0), None if self._cache.reuses_empty_blocks else Segment(0, 0))
        if length > path[-1].end:
            path.append(Segment(path[-1].end, length))
        for segment in reversed(path):
            if (users := pool.users.pop(segment, 1) - 1) > 0:
                pool.users[segment] = users
            else:
                pool.give(segment.end // block - segment.start // block, segment)
