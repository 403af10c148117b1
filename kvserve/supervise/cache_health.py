"""The cache's health under the same names for every engine, and the advice that it calls for."""

from collections.abc import Mapping

from kvserve.core.observation import Counters, percentile_bound

METRICS = {
    "cache_usage": "Share of the cache that running requests hold, from 0 to 1.",
    "capacity_tokens": "Tokens that the cache holds.",
    "prefix_hit_rate": "Share of prompt tokens that came from the cache, from 0 to 1.",
    "prompt_tokens_total": "Prompt tokens that were looked up in the cache.",
    "cached_tokens_total": "Prompt tokens that came from the cache.",
    "requests_total": "Finished requests.",
    "too_long_requests_total": "Requests that were refused because the prompt was longer than the context.",
    "refused_requests_total": "Requests that were refused as invalid, those that were too long among them.",
    "prompt_p50_tokens": "Half of the prompts were at most this long.",
    "prompt_p99_tokens": "99% of the prompts were at most this long.",
    "output_p50_tokens": "Half of the answers were at most this long.",
    "output_p99_tokens": "99% of the answers were at most this long.",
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
    lengths = {
        f"{part}_p{percent}_tokens": percentile_bound(histogram, percent, own.requests or 0)
        for part, histogram in {"prompt": now.prompt_lengths, "output": now.output_lengths}.items()
        for percent in (50, 99)
    }
    return dict.fromkeys(METRICS) | {
        **lengths,
        "too_long_requests_total": count("too_long"),
        "refused_requests_total": count("refused"),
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


def advise(metrics: Mapping[str, float | None], server: str) -> dict[str, str]:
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
    if too_long := value["too_long_requests_total"]:
        advice["too long"] = (
            f"{too_long:,.0f} of {too_long + requests:,.0f} requests were refused as too long. Raise context."
        )
    refused = value["refused_requests_total"]
    if refused + requests >= _ENOUGH_REQUESTS and refused > 0.01 * (refused + requests):
        advice["refused"] = (
            f"{refused:,.0f} of {refused + requests:,.0f} requests were refused. The engine tells only the "
            "client why; if they were too long, raise context."
        )
    to_tune = f"`kvserve tune {server}` sizes the cache from this server's traffic."
    return {subject: f"{text} {to_tune}" for subject, text in advice.items()}
