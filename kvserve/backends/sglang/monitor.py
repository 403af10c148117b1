"""Reading SGLang. Its /health computes a token, and gives 503 after any 20 s with no output."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from kvserve.backends.contract.monitor import FLAG_FIX, SHRINK, Ask, Monitor, Reply, Samples, adapters_in
from kvserve.backends.sglang.algorithms import METHODS
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.observation import Counters, Observed
from kvserve.core.units import GIB

_TORCH_NAMES = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float32": "f32",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e4m3fnuz": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
}
_CACHE_TOO_SMALL = "cannot hold even one request|state cache is too small"
_NO_ROOM_FOR_CACHE = r"Loaded weights leave no GPU memory|Not enough memory\. Please try to increase"
_OTHER_BACKEND = "Choose another attention_backend or kv_cache.precision, or leave both to kvserve."


class SglangMonitor(Monitor):
    alive_path = "/v1/models"
    has_workers = True
    length_histograms = ("sglang:prompt_tokens_histogram", "sglang:generation_tokens_histogram")
    shortages = (_CACHE_TOO_SMALL, _NO_ROOM_FOR_CACHE)
    patterns: ClassVar = {
        "dtype": r"(?:KV Cache (?:is allocated|VA upper bound)\. dtype|Using KV cache dtype): torch\.(\w+)",
        "tokens": r"max_total_num_tokens=(\d+), chunked_prefill_size",
        "rows": r"KV Cache is allocated\..{0,80}#tokens: (\d+)",
        "context": r"max_running_requests=\d+, context_len=(\d+)",
        "requests": r"max_running_requests=(\d+), context_len",
        "device": r"context_len=\d+, available_(cpu|gpu)_mem",
        "weights": r"Load weight end\..{0,200} mem usage=([\d.]+) GB",
    }
    phases: ClassVar = {
        "server_args=": "starting workers",
        "Load weight begin": "loading weights",
        "Load weight end": "allocating the cache",
        "graph begin": "capturing graphs",
        "Uvicorn running": "warming up",
    }
    causes: ClassVar = {
        _NO_ROOM_FOR_CACHE: (
            "The weights leave no room for a cache; raise memory_fraction, add GPUs or take a smaller model."
        ),
        r"Capture (?:cuda|prefill CUDA) graph failed": "Lower memory_fraction, so that the graphs have room.",
        r"chunked_prefill_size must be divisible": "Make chunked_prefill a multiple of kv_cache.block_size.",
        r"are mutually exclusive": "Take one of the two settings out of the profile.",
        r"was removed in SGLang": FLAG_FIX,
        r"KV4 MHA expects|TRTLLM MHA backend for|requires Blackwell SM|Backend requires SM": _OTHER_BACKEND,
        r"fp8e4nv not supported in this architecture": _OTHER_BACKEND,
        _CACHE_TOO_SMALL: f"{SHRINK}; or raise memory_fraction.",
        r"is not divisible by weight quantization block": "Set parallel.expert, or a lower parallel.tensor.",
        r"Not enough host memory available": "Lower kv_cache.offload.",
        r"The memory capacity is unbalanced": "Another program holds memory on one of the GPUs; stop it.",
    }

    def __init__(self, argv: Sequence[str] = ()) -> None:
        super().__init__(argv)
        self._failed_check = False

    def try_out(self, ask: Ask, model: str) -> Reply | None:
        """Its own check knows what to send to a model that embeds, and to half of a disaggregated pair."""
        reply = ask("/health_generate")
        return None if reply.status == 200 else reply

    def observe(self, ask: Ask, model: str) -> Observed:
        info = _server_info(ask)
        kind = self._cache_type(info.at("kv_cache_dtype"))
        tokens = info.number_at("max_total_num_tokens") or self._count("tokens")
        # Before 0.5.21 it reports the tokens of one GPU, of those that share out each request.
        if tokens and any(int(match[1]) == tokens for match in list(self._all("rows"))[:1]):
            tokens *= info.number_at("dcp_size") or 1
        promised = self._count("context") or ask("/v1/models").number_at("data", 0, "max_model_len")
        # It starts with a pool below the context, and then refuses the requests that do not fit.
        context = min(promised, tokens) if promised and tokens else None
        on_gpu = None if self._last("device") is None else self._last("device") == "gpu"
        no_radix, weights = info.at("disable_radix_cache"), self._last("weights")
        return Observed(
            k=kind,
            v=kind,
            context=context,
            capacity_tokens=tokens,
            concurrency=tokens / context if tokens and context else None,
            max_requests=self._count("requests"),
            attention_backend=info.at("attention_backend") or info.at("decode_attention_backend"),
            attention_on_gpu=on_gpu,
            block_size=info.number_at("page_size"),
            prefix_caching=None if no_radix is None else not no_radix,
            gpu_layers=None if on_gpu is None else "all" if on_gpu else 0,
            # On the CPU that figure is a difference of free host RAM, which others change too.
            weights_bytes=round(float(weights) * GIB) if weights and on_gpu else None,
            kv_bytes=self._cache_bytes(ask, info),
            replicas=_replicas(info) if info.at("dp_size") else None,
            speculation=_speculation(info),
            adapters=adapters_in(ask("/v1/models")),
        )

    def _cache_type(self, asked: object) -> str | None:
        """A draft model's pool, or an indexer's, can have another type than the model's."""
        stored = [_TORCH_NAMES.get(match[1]) for match in self._all("dtype")]
        # Block-scaled types are logged as the type that their bytes are kept in.
        is_scaled = asked in NOMINAL_BITS and asked not in _TORCH_NAMES.values()
        return (
            str(asked) if stored and (is_scaled or (asked and asked in stored)) else next(iter(stored), None)
        )

    def _cache_bytes(self, ask: Ask, info: Reply) -> int | None:
        exact = Samples(ask("/metrics").text, "sglang:").highest("kv_cache_memory_usage_gb")
        size = exact or info.at("internal_states", 0, "memory_usage", "kvcache")
        return round(size * GIB) if isinstance(size, float) else None

    def counters(self, text: str) -> Counters:
        samples = Samples(text, "sglang:")
        prompts, usage = samples.total("prompt_tokens_total"), samples.highest("token_usage")

        def since_start(name: str) -> float | None:
            """Such a counter has no sample until it first counts."""
            return None if prompts is None else samples.total(name) or 0

        counters = Counters(
            cache_usage=usage,
            running=samples.total("num_running_reqs"),
            waiting=samples.total("num_queue_reqs"),
            requests=samples.total("num_requests_total"),
            prefix_queries=prompts,
            prefix_hits=since_start("cached_tokens_total"),
            preemptions=since_start("num_retracted_requests_total"),
            evicted_tokens=since_start("evicted_tokens_total"),
            refused=samples.total_where("http_responses_total", method="POST", status_code="400")
            if samples.each("http_responses_total")
            else None,
            progress=(
                prompts,
                usage,
                *map(samples.total, ("generation_tokens_total", "realtime_tokens_total")),
            ),
        )
        return self._with_lengths(counters, text)

    def may_probe(self, clients_wait: Callable[[], bool]) -> bool:
        return True

    def probe(self, ask: Ask, model: str, *, clients_wait: bool) -> Reply:
        """The scheduler answers /server_info even while paused, and takes no cache for it.

        Its own check also covers the detokenizer. But that fails in a pause, which /ready tells of, and
        on an idle engine it takes a page. A failed check turns /ready off too, so it is repeated.
        """
        if not (self._failed_check or (clients_wait and ask("/ready").status == 200)):
            return _server_info(ask)
        reply = ask("/health_generate")
        self._failed_check = reply.status != 200
        return reply


def _server_info(ask: Ask) -> Reply:
    info = ask("/server_info")
    return ask("/get_server_info") if info.status == 404 else info


def _speculation(info: Reply) -> str | None:
    word = info.at("speculative_algorithm")
    # SGLang renames the algorithm for Gemma's assistants, which read the model's own cache.
    named = METHODS.get(str(word).upper(), "mtp" if word == "FROZEN_KV_MTP" else str(word))
    return named if word else "off" if info.at("dp_size") else None


def _replicas(info: Reply) -> int:
    """Before 1.0, dp_size also counts the replicas of data-parallel attention."""
    sizes = [info.number_at(name) or 1 for name in ("dp_size", "attn_dp_size")]
    return max(sizes) if info.at("enable_dp_attention") else sizes[0] * sizes[1]


MONITOR = SglangMonitor
