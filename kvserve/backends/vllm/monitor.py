"""Reading vLLM. Its API process answers /health and /metrics even while the engine core is frozen."""

from collections.abc import Callable
from typing import ClassVar

from kvserve.backends.monitoring import SHRINK, Ask, Monitor, Samples, whole
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.observation import Counters, Observed
from kvserve.core.units import GIB

_NAMES = {"fp8": "fp8_e4m3", "bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_RECURRENT_BACKENDS = ("GDN", "MAMBA", "LINEAR", "SHORT_CONV", "KDA")
# From here on a block that holds no prefix is the first to be reused (v1/core/block_pool.py).
_PROBES_EVICT_NOTHING = (0, 26)
_OTHER_TYPE = "Choose another kv_cache.precision, or leave attention_backend and kv_cache.block_size unset."


class VllmMonitor(Monitor):
    has_workers = True
    key_variable = "VLLM_API_KEY"
    patterns: ClassVar = {
        "release": r"Initializing a V1 LLM engine \(v(\d+)\.(\d+)",
        "dtype": r" dtype=torch\.(\w+), max_seq_len",
        "quantization": r", quantization=([\w-]+),",
        "asked": r", kv_cache_dtype=(\w+),",
        "device": r", device_config=(\w+),",
        "stored": r"Using (\w+) data type to store kv cache",
        "backend": r"Using (?:AttentionBackendEnum\.(\w+) backend\.|(\w+) attention backend)",
        "layers": r"attention +\| +\d+ \| (\w+)(?: \[kv_cache=(\w+))?",
        "tokens": r"KV cache size: ([\d,]+) tokens",
        "concurrency": r"Maximum concurrency for ([\d,]+) tokens per request: ([\d.]+)x",
        "weights": r"Model loading took ([\d.]+) ?GiB",
        "available": r"Available KV cache memory: ([\d.]+) GiB",
        "final": r"Memory after warmup: .{0,300} KV cache blocks \(([\d.]+) GiB\)",
    }
    phases: ClassVar = {
        "Initializing a V1 LLM engine": "starting workers",
        "Starting to load model": "loading weights",
        "Model loading took": "compiling and measuring memory",
        "KV cache size": "warming up",
        "Capturing CUDA graph": "capturing graphs",
        "init engine": "opening the port",
    }
    causes: ClassVar = {
        r"To serve at least one request with the model": f"{SHRINK}; or give the cache more memory.",
        r"No available memory for the cache blocks|Cannot auto-fit max_model_len": (
            "The weights leave no room for a cache; raise memory_fraction, add GPUs or take a smaller model."
        ),
        r"is less than desired (?:GPU|CPU) memory utilization": (
            "Other programs hold memory; stop them, or lower memory_fraction."
        ),
        r"No valid attention backend found|is not valid for this configuration": _OTHER_TYPE,
        r"FP8 KV cache (?:is not supported|on CPU requires)|kv-cache is not supported with": _OTHER_TYPE,
        r"does not match the q_data_type torch\.float8_e5m2|assert self\.kv_cache_dtype in": (
            "This attention backend cannot run that cache type; set kv_cache.precision: fp8."
        ),
        r"For FP8 input, output must have dtype BF16": (
            "FlashAttention 3 runs an FP8 cache only with a bfloat16 model; set kv_cache.precision: 16bit."
        ),
        r'kv_cache_dtype="\w+" is incompatible with dtype': "Set kv_cache.precision: 16bit.",
        r"exceeds available Mamba cache blocks": "Lower max_requests.",
        r"must be divisible by tensor parallel size": "Make parallel.tensor divide the attention heads.",
        r"is larger than the number of available GPUs": "Lower parallel.tensor or parallel.pipeline.",
        r"Bfloat16 is only supported on GPUs with": "Add --dtype half under backends.vllm.args.",
        r"Failed to infer device type": "vLLM sees no GPU; check the driver, or use --backend llamacpp.",
    }

    def observe(self, ask: Ask, model: str) -> Observed:
        config = next(iter(Samples(ask("/metrics").text, "vllm:").each("cache_config_info")), ({}, 0))[0]
        kind, backend = self._cache_type(config.get("cache_dtype")), self._backend()
        fits = next(reversed(self._all("concurrency")), None)
        on_gpu = None if self._last("device") is None else self._last("device") != "cpu"
        size, weights = self._last("final") or self._last("available"), self._last("weights")
        return Observed(
            k=kind,
            v=kind,
            context=ask("/v1/models").number_at("data", 0, "max_model_len") or whole(fits and fits[1]),
            capacity_tokens=self._count("tokens") or whole(config.get("kv_cache_size_tokens")),
            concurrency=float(fits[2]) if fits else None,
            attention_backend=backend,
            attention_on_gpu=on_gpu,
            block_size=whole(config.get("block_size")),
            prefix_caching={"True": True, "False": False}.get(config.get("enable_prefix_caching", "")),
            gpu_layers=None if on_gpu is None else "all" if on_gpu else 0,
            weights_bytes=round(float(weights) * GIB) if weights else None,
            kv_bytes=whole(config.get("kv_cache_memory_bytes"))
            or (round(float(size) * GIB) if size else None),
        )

    def _cache_type(self, labelled: str | None) -> str | None:
        """The layers' own word comes first: a worker can change the type behind the API process."""
        in_layers = next((match[2] for match in self._all("layers") if match[2]), None)
        name = in_layers or self._last("stored") or labelled or self._last("asked")
        if name == "auto":
            may_be_fp8 = (self._last("quantization") or "").startswith(("compressed", "modelopt"))
            name = None if may_be_fp8 and not self._all("layers") else self._last("dtype")
        name = _NAMES.get(name or "", name)
        return name if name in NOMINAL_BITS else None

    def _backend(self) -> str | None:
        names = [match[1] or match[2] for match in (*self._all("layers"), *self._all("backend"))]
        return next((name for name in names if not name.startswith(_RECURRENT_BACKENDS)), None)

    def counters(self, text: str) -> Counters:
        samples = Samples(text, "vllm:")
        usage, queries = samples.highest("kv_cache_usage_perc"), samples.total("prefix_cache_queries_total")
        sleep = samples.each("engine_sleep_state")
        return Counters(
            cache_usage=usage,
            running=samples.total("num_requests_running"),
            waiting=samples.total("num_requests_waiting"),
            requests=samples.total("request_success_total"),
            prefix_queries=queries,
            prefix_hits=samples.total("prefix_cache_hits_total"),
            preemptions=samples.total("num_preemptions_total"),
            # A long prompt yields no token for a while, but takes more blocks at each step.
            progress=(
                usage,
                queries,
                *map(samples.total, ("prompt_tokens_total", "generation_tokens_total")),
            ),
            asleep=any(labels.get("sleep_state") == "awake" and not value for labels, value in sleep),
        )

    def may_probe(self, clients_wait: Callable[[], bool]) -> bool:
        """Older releases take the probe's block from a cached prefix, so there it needs a reason."""
        releases = [(int(match[1]), int(match[2])) for match in self._all("release")]
        return all(release >= _PROBES_EVICT_NOTHING for release in releases) or clients_wait()


MONITOR = VllmMonitor
