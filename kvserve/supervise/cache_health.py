"""The cache's health under the same names for every engine, and the advice that it calls for."""

from collections.abc import Mapping

from kvserve.core.observation import Counters

METRICS = {
    "cache_usage": "Share of the cache that running requests hold, from 0 to 1.",
    "capacity_tokens": "Tokens that the cache holds.",
    "prefix_hit_rate": "Share of prompt tokens that came from the cache, from 0 to 1.",
    "prompt_tokens_total": "Prompt tokens that were looked up in the cache.",
    "cached_tokens_total": "Prompt tokens that came from the cache.",
    "requests_total": "Finished requests.",
    "preemptions_total": "Times that a running request lost its cache to another.",
    "evicted_tokens_total": "Tokens of cached prefixes that were dropped to make room.",
    "running_requests": "Requests that are being computed.",
    "waiting_requests": "Requests in the queue.",
    "gpu_memory_bytes": "What the engine holds on its fullest GPU.",
    "restarts_total": "Restarts of the engine.",
}
_ENOUGH_REQUESTS = 20
_MORE_ROOM = "Choose a smaller kv_cache.precision, or give the cache more memory"


def metrics_from(now: Counters | None, own: Counters | None) -> dict[str, float | None]:
    """`own` is what kvserve's own requests have added, which is no user's traffic."""
    now, own = now or Counters(), own or Counters()

    def count(name: str) -> int | None:
        total = getattr(now, name)
        return None if total is None else max(0, round(total - (getattr(own, name) or 0)))

    queries, hits = count("prefix_queries"), count("prefix_hits")
    return dict.fromkeys(METRICS) | {
        "cache_usage": now.cache_usage,
        "prefix_hit_rate": min(1, hits / queries) if queries and hits is not None else None,
        "prompt_tokens_total": queries,
        "cached_tokens_total": hits,
        "requests_total": count("requests"),
        "preemptions_total": count("preemptions"),
        "evicted_tokens_total": count("evicted_tokens"),
        "running_requests": None if now.running is None else round(now.running),
        "waiting_requests": None if now.waiting is None else round(now.waiting),
    }


def advise(metrics: Mapping[str, float | None]) -> dict[str, str]:
    """By subject, so that a figure that moves does not count as new advice."""
    value = {name: metrics.get(name) or 0 for name in METRICS}
    requests, advice = value["requests_total"], {}
    if requests >= _ENOUGH_REQUESTS and value["preemptions_total"] > 0.05 * requests:
        advice["preemptions"] = (
            f"Preemptions are {value['preemptions_total'] / requests:.0%} of requests, and each is computed "
            f"again. {_MORE_ROOM}; or lower max_requests."
        )
    if value["waiting_requests"] and value["cache_usage"] >= 0.9:
        advice["full"] = f"Requests wait because the cache is {value['cache_usage']:.0%} full. {_MORE_ROOM}."
    turned_over = value["evicted_tokens_total"] > value["capacity_tokens"] > 0
    if requests >= _ENOUGH_REQUESTS and turned_over and value["prefix_hit_rate"] < 0.1:
        advice["evictions"] = (
            "Prefixes are evicted, and few are reused. If prompts share prefixes, set kv_cache.offload."
        )
    return advice
