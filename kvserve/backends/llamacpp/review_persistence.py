"""Where llama-server's slot files cannot keep a cache."""

from collections.abc import Iterator

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.llamacpp import rules
from kvserve.backends.llamacpp.resolve import Server
from kvserve.core.findings import Finding


def review_persistence(server: Server, passed: Passed) -> Iterator[Finding]:
    cache = server.request.options.kv_cache
    obstacles = {
        "prefix caching is off": not cache.prefix_caching,
        "--slot-save-path gives the slot files to you": passed.last("--slot-save-path"),
        "a slot's file does not say which adapters computed it": (
            server.request.adapters or passed.last("--lora", "--lora-scaled")
        ),
    }
    if cache.persist and (reason := next((text for text, holds in obstacles.items() if holds), None)):
        yield rules.NOT_PERSISTED.found(
            f"The cache will not be kept across restarts: {reason}.",
            field="kv_cache.persist",
            fix="Remove the key.",
            set={"kv_cache.persist": None},
        )
