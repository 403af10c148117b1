"""Send a sample of the trace to a server of our own, and hold its count against the prediction."""

import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kvserve.backends.contract.monitor import new_monitor
from kvserve.backends.contract.sampler import get_sampler
from kvserve.compare.client import RequestFailed
from kvserve.compare.hosting import Host, NotServed, fresh_server
from kvserve.compare.variants import changed
from kvserve.core.errors import CheckFailed, EngineFailed, UsageError
from kvserve.core.storage import state_dir
from kvserve.core.units import size_literal
from kvserve.planning.plan import Plan
from kvserve.planning.planner import make_plan
from kvserve.supervise.client import Client
from kvserve.tune.policies import cache_of
from kvserve.tune.policies.contract import NotModelled
from kvserve.tune.prefixes import Request, Segment
from kvserve.tune.traffic import Progress, Traffic
from kvserve.tune.tuning import Replay

_FIRST_ID, _LAST_ID, _SMALLEST_VOCABULARY = 260, 20_000, 512
"""Special and byte tokens stand at either end of a vocabulary."""
_COMMON_SHARE = 0.05
_MARGIN = 8
"""Engines keep a few tokens of the context back."""
_METRICS_SECONDS = 30


def sample(requests: Sequence[Request], size: int) -> list[Request]:
    """Whole conversations, in the trace's order. One is known by its first segment that few others have."""
    uses = Counter(segment for request in requests for segment in request.path)
    rare = min(size / 2, max(2, _COMMON_SHARE * len(requests)))
    conversations: dict[Segment, list[int]] = {}
    for at, request in enumerate(requests):
        own = next((segment for segment in request.path if uses[segment] <= rare), request.path[-1])
        conversations.setdefault(own, []).append(at)
    drawn = random.Random(0).sample(list(conversations.values()), len(conversations))
    return [requests[at] for at in sorted([at for turns in drawn for at in turns][:size])]


def token_ids(requests: Sequence[Request], vocabulary: int | None) -> dict[Segment, list[int]]:
    """Made-up tokens that share what the prompts share. Branches begin with different ones."""
    ids, draw = range(_FIRST_ID, min(_LAST_ID, vocabulary or _SMALLEST_VOCABULARY)), random.Random(0)
    tokens: dict[Segment, list[int]] = {}
    branches: Counter[Segment | None] = Counter()
    for request in requests:
        for parent, segment in zip((None, *request.path), request.path, strict=False):
            if segment not in tokens:
                branches[parent] += 1
                rest = draw.choices(ids, k=segment.end - segment.start - 1)
                tokens[segment] = [ids[branches[parent] % len(ids)], *rest]
    return tokens


def replay(plan: Plan, traffic: Traffic, size: int, clients: int, progress: Progress) -> Replay:
    if not plan.ok:
        raise CheckFailed(plan.errors)
    if not get_sampler(plan.backend.name).takes_ids:
        raise UsageError(f"--replay: {plan.backend.title} counts no cached tokens; use --backend llamacpp")
    if plan.decision.options.kv_cache.offload == "auto" and plan.settings.offload_bytes:
        # Else the server would get none, or another size if free RAM has changed.
        fixed = changed(plan, {"kv_cache.offload": size_literal(plan.settings.offload_bytes)})
        plan = make_plan(fixed, plan.backend, plan.facts)
    log = state_dir() / "tune" / f"{plan.profile.name}-replay.log"
    try:
        with fresh_server(plan, {}, log, lambda step: progress("starting a server", 0)) as host:
            return _measure(host, traffic, size, clients, progress)
    except NotServed as error:
        raise EngineFailed(f"the replay's server did not run: {error}") from error
    except RequestFailed as error:
        raise EngineFailed(f"the replay stopped: {error}. The engine's log is {log}.") from error
    except _NothingFits:
        raise UsageError("--replay: no request of the trace fits the context; raise it") from None


class _NothingFits(Exception):
    """Not one of our errors, which would count as the server's failure."""


def _measure(host: Host, traffic: Traffic, size: int, clients: int, progress: Progress) -> Replay:
    plan, cache = host.server.plan, None
    with suppress(NotModelled):
        cache = cache_of(plan, host.server.observed.capacity_tokens)
    longest = plan.settings.context - _MARGIN
    fitting = cache.served(traffic.requests) if cache else [r for r in traffic.requests if r.total <= longest]
    if not (sent := sample(fitting, size)):
        raise _NothingFits
    tokens, sampler = token_ids(sent, plan.decision.request.model.vocab_size), host.client.sampler

    def cached_tokens(request: Request) -> int:
        prompt = [token for segment in request.path for token in tokens[segment]]
        body = {"prompt": prompt, "temperature": 0, **sampler.exactly(max(1, request.output))}
        return sampler.cached_tokens(host.client.post("/v1/completions", body)) or 0

    pool, cached = ThreadPoolExecutor(clients), 0
    try:
        for done, count in enumerate(pool.map(cached_tokens, sent), 1):
            cached += count
            progress(f"replaying {len(sent):,} requests", done / len(sent))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    predicted = cache.simulate(sent, clients) if cache else None
    return Replay(
        requests=len(sent),
        hit_rate=cached / sum(request.prompt for request in sent),
        preemptions=_preemptions(host),
        predicted_hit_rate=predicted.hit_rate(sent) if predicted else None,
        predicted_preemptions=predicted.preemptions if predicted else None,
    )


def _preemptions(host: Host) -> int | None:
    metrics = Client(host.server.url, _METRICS_SECONDS)("/metrics").text
    counters = new_monitor(host.server.plan.backend.name).counters(metrics)
    return None if counters is None or counters.preemptions is None else round(counters.preemptions)
