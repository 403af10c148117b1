"""SGLang's radix cache (srt/mem_cache/radix_cache.py). Eviction takes the least recently used leaf, whole."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush

from kvserve.core.units import round_up
from kvserve.planning.plan import Plan
from kvserve.tune.policies.contract import Cache, HostTier, NotModelled, Outcome, host_tokens
from kvserve.tune.prefixes import Request

_KEPT_BACK = 7
"""A prompt must be so much shorter than the context (managers/utils.py)."""


@dataclass(frozen=True, kw_only=True)
class SglangCache(Cache):
    page: int
    chunk: int
    batch_requests: int | None = None

    def served(self, requests: Sequence[Request]) -> list[Request]:
        longest = self.longest - _KEPT_BACK
        return [request for request in super().served(requests) if request.prompt <= longest]

    def simulate(self, served: Sequence[Request], clients: int) -> Outcome:
        """Retractions depend on the max_tokens that it reserves room for, which a trace does not tell."""
        tree, host = _Radix(self), HostTier(self.host_tokens)
        most, cached, step = min(clients, self.batch_requests or clients), [], 0
        running: list[tuple[int, int, _Node, Request]] = []
        for index, request in enumerate(served):
            needed = round_up(request.total, self.page)
            while running and (
                len(running) >= most or tree.locked + needed - tree.shared(request) > self.tokens
            ):
                step, _, node, finished = heappop(running)
                tree.finish(node, finished)
            node, hit = tree.start(request)
            heappush(running, (step + request.output, index, node, request))
            from_host = host.use(request) // self.page * self.page if self.host_tokens else 0
            cached.append(max(hit, from_host) if self.reuses else 0)
        return Outcome(cached, 0 if most == 1 else None)


def cache_of(plan: Plan, capacity: int) -> SglangCache:
    request, settings, run = plan.decision.request, plan.settings, plan.decision.resolved
    if (request.passed.value("--radix-eviction-policy") or "lru") != "lru":
        raise NotModelled("only the lru value of --radix-eviction-policy is simulated")
    if run.replicas > 1 or request.passed.last("--hicache-storage-backend", "--disaggregation-mode"):
        raise NotModelled("args give SGLang several caches")
    all_bytes = (plan.memory.kv_bytes or 0) * max(1, len(request.gpus))
    on_host = host_tokens(settings.offload_bytes, capacity, all_bytes)
    return SglangCache(
        tokens=capacity,
        context=settings.context,
        host_tokens=on_host or int((run.offload_ratio or 0) * capacity),
        reuses=settings.prefix_caching,
        page=settings.block_size or 1,
        chunk=run.schedule.chunk or settings.context,
        batch_requests=run.running_cap,
    )


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node"
    end: int
    request: Request
    """One whose prompt passes here."""
    key: object = None
    users: int = 0
    children: "dict[object, _Node]" = field(default_factory=dict)


class _Radix:
    def __init__(self, cache: SglangCache) -> None:
        self._page, self._chunk, self._free = cache.page, cache.chunk, cache.tokens
        self._root = _Node(None, 0, Request(0, 0))  # type: ignore[arg-type]
        self._idle: OrderedDict[_Node, None] = OrderedDict()
        """Least recently used first. A node comes after all that are below it."""
        self.locked = 0

    def _child(self, node: _Node, request: Request, limit: int) -> tuple[_Node | None, int]:
        """The child that the prompt enters, and where it leaves it. A child is known by its first page."""
        first = node.end + self._page
        child = node.children.get(request.segment_at(first)) if first <= limit else None
        end = min(child.end, limit, request.shares_with(child.request)) if child else 0
        return child, end - end % self._page

    def shared(self, request: Request) -> int:
        """The tokens of the prompt that running requests hold."""
        node = self._root
        while True:
            child, end = self._child(node, request, request.prompt)
            if not (child and child.users):
                return node.end
            if end < child.end:
                return end
            node = child

    def _lock_match(self, node: _Node, request: Request, limit: int) -> _Node:
        while True:
            child, end = self._child(node, request, limit)
            if child is None:
                return node
            if end < child.end:
                lower, child = child, _Node(node, end, request, child.key, child.users)
                lower.parent, lower.key = child, lower.request.segment_at(end + self._page)
                node.children[child.key], child.children[lower.key] = child, lower
                if not lower.users:
                    self._idle.move_to_end(lower)  # a match touches the node before it splits it
            if not child.users:
                self._idle.pop(child, None)
                self.locked += child.end - node.end
            child.users += 1
            node = child

    def start(self, request: Request) -> tuple[_Node, int]:
        node = self._lock_match(self._root, request, request.prompt - 1)
        hit, whole = node.end, request.prompt - request.prompt % self._page
        for end in (*range(hit + self._chunk, whole, self._chunk), whole):
            node = self._lock_match(node, request, end)
            if end > node.end:
                self._take(end - node.end)
                key = request.segment_at(node.end + self._page)
                node.children[key] = child = _Node(node, end, request, key, users=1)
                node = child
        self._take(self._beyond(node, request))
        return node, hit

    def _beyond(self, node: _Node, request: Request) -> int:
        """The pages of its output, whose last token is never computed."""
        return round_up(max(request.prompt, request.total - 1), self._page) - node.end

    def _take(self, tokens: int) -> None:
        self.locked += tokens
        self._free -= tokens
        while self._free < 0 and self._idle:
            leaf = next(iter(self._idle))
            while leaf.children:
                leaf = next(iter(leaf.children.values()))
            del self._idle[leaf], leaf.parent.children[leaf.key]
            self._free += leaf.end - leaf.parent.end

    def finish(self, node: _Node, request: Request) -> None:
        taken, end = self._beyond(node, request), (request.total - 1) // self._page * self._page
        self.locked -= taken
        self._free += taken - max(0, end - node.end)
        if end > node.end:
            key = object()  # no later prompt holds this output
            node.children[key] = output = _Node(node, end, request, key)
            self._idle[output] = None
        while node is not self._root:
            node.users -= 1
            if not node.users:
                self._idle[node] = None
                self.locked -= node.end - node.parent.end
            node = node.parent
