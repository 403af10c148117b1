"""Reading vLLM. Its API process answers /health and /metrics even while the engine core is frozen."""

import re
from collections.abc import Callable, Sequence
from typing import ClassVar

from kvserve.backends.contract.monitor import (
    COMPLETIONS,
    EMBEDDINGS,
    SHRINK,
    Ask,
    Monitor,
    Samples,
    adapters_in,
    whole,
)
from kvserve.backends.vllm import history
from kvserve.backends.vllm.methods import method_named
from kvserve.core.names import NOMINAL_BITS
from kvserve.core.observation import Counters, Observed
from kvserve.core.releases import release
from kvserve.core.units import GIB

_NAMES = {"fp8": "fp8_e4m3", "bfloat16": "bf16", "float16": "f16", "float32": "f32"}
# Recurrent layers, and the side caches of sparse attention, are listed as attention too.
SIDE_BACKEND = re.compile("GDN|MAMBA|LINEAR|CONV|KDA|INDEX|Compressor|TAIL|SUMMARY|SPARSE_SWA")
_ENCODER = re.compile("vis(?:ion|ual)|audio|speech|sound|image|tower|encoder|vpm|vit\\b")
_OWN_NAMES = {"ROCM_AITER_FA": "FLASH_ATTN", "ROCM_AITER_TRITON_MLA": "AITER_TRITON_MLA"}
"""Backends that call themselves by another name than the one that selects them."""
# Such a server takes requests from its router, and some connectors raise on any other.
_HALF_OF_A_PAIR = re.compile(r"\b(?:kv_producer|kv_consumer|ec_producer)\b")
_WORK_ROUTE = "/.+"
"""A path that is no route has the handler `none`."""
_USUAL_SAMPLE = 0.01
_CACHE_TOO_SMALL = "To serve at least one request with the model"
_NO_ROOM_FOR_CACHE = "No available memory for the cache blocks|Cannot auto-fit max_model_len"
_OTHER_TYPE = "Choose another kv_cache.precision, or leave attention_backend and kv_cache.block_size unset."


class VllmMonitor(Monitor):
    has_workers = True
    length_histograms = ("vllm:request_prompt_tokens", "vllm:request_generation_tokens")
    key_variable = "VLLM_API_KEY"
    shortages = (_CACHE_TOO_SMALL, _NO_ROOM_FOR_CACHE)
    patterns: ClassVar = {
        "release": r"Initializing a V1 LLM engine \(v(\d+)\.(\d+)",
        "dtype": r" dtype=torch\.(\w+), max_seq_len",
        "quantization": r", quantization=([\w-]+),",
        "asked": r", kv_cache_dtype=(\w+),",
        "speculation": r", speculative_config=(?:None|SpeculativeConfig\(method='(\w+)')",
        "device": r", device_config=(\w+),",
        "stored": r"Using (\w+) data type to store kv cache",
        "backend": r"Using (?:AttentionBackendEnum\.(\w+) backend\.|(\w+) attention backend)",
        "table": r"Backends selected for (.+)",
        "layers": r"attention +\| +\d+ \| (\w+)(?: \[kv_cache=(\w+)\])? *(?:\| (.*))?",
        "tokens": r"KV cache size: ([\d,]+) tokens",
        "concurrency": r"Maximum concurrency for ([\d,]+) tokens per request: ([\d.]+)x",
        "weights": r"Model loading took ([\d.]+) ?GiB",
        "available": r"Available KV cache memory: ([\d.]+) GiB",
        "longest": r"estimated maximum model length is (\d+)",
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
        _CACHE_TOO_SMALL: f"{SHRINK}; or give the cache more memory.",
        _NO_ROOM_FOR_CACHE: (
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
        r"must be <= max_num_batched_tokens|is larger than max_num_batched_tokens": "Raise chunked_prefill.",
        r"is not divisible by weight quantization block": "Set parallel.expert, or a lower parallel.tensor.",
        r"is greater than max_lora_rank": "Raise --max-lora-rank under backends.vllm.args.",
        r"exceeds available Mamba cache blocks": "Lower max_requests.",
        r"must be divisible by tensor parallel size": "Make parallel.tensor divide the attention heads.",
        r"is larger than the number of available GPUs": "Lower parallel.tensor or parallel.pipeline.",
        r"Bfloat16 is only supported on GPUs with": "Add --dtype half under backends.vllm.args.",
        r"Failed to infer device type": "vLLM sees no GPU; check the driver, or use --backend llamacpp.",
    }

    def __init__(self, argv: Sequence[str] = ()) -> None:
        super().__init__(argv)
        is_paired = _HALF_OF_A_PAIR.search(" ".join(argv))
        self.routes = () if is_paired else (COMPLETIONS, EMBEDDINGS, "/pooling")
        self._pause_routes = ["is_paused", "is_sleeping"]
        self._most_evicted = 0.0

    def read(self, line: str) -> None:
        tables = self._all("table")
        is_drafts_row = " | " in line and tables and tables[-1][1] != tables[0][1]
        if not is_drafts_row:
            super().read(line)

    def observe(self, ask: Ask, model: str) -> Observed:
        config = next(iter(Samples(ask("/metrics").text, "vllm:").each("cache_config_info")), ({}, 0))[0]
        kind, backend = self._cache_type(config.get("cache_dtype")), self._backend()
        fits = next(reversed(self._all("concurrency")), None)
        on_gpu = None if self._last("device") is None else self._last("device") != "cpu"
        size, weights = self._last("final") or self._last("available"), self._last("weights")
        models, drafts = ask("/v1/models"), self._all("speculation")
        word = drafts[-1][1] or "off" if drafts else None
        return Observed(
            k=kind,
            v=kind,
            context=models.number_at("data", 0, "max_model_len") or whole(fits and fits[1]),
            capacity_tokens=self._count("tokens") or whole(config.get("kv_cache_size_tokens")),
            concurrency=float(fits[2]) if fits else None,
            attention_backend=backend,
            attention_on_gpu=on_gpu,
            block_size=whole(config.get("block_size")),
            prefix_caching={"True": True, "False": False}.get(config.get("enable_prefix_caching", "")),
            gpu_layers=None if on_gpu is None else "all" if on_gpu else 0,
            speculation=word and (method_named(word) or word),
            adapters=adapters_in(models),
            weights_bytes=round(float(weights) * GIB) if weights else None,
            kv_bytes=whole(config.get("kv_cache_memory_bytes"))
            or (round(float(size) * GIB) if size else None),
        )

    def _cache_type(self, labelled: str | None) -> str | None:
        """The layers' own word comes first: a worker can change the type behind the API process."""
        in_layers = next((match[2] for match in self._model_rows() if match[2]), None)
        drafts_own = "kv_cache_dtype" in (self.value_of("--speculative-config") or "")
        name = in_layers or (None if drafts_own else self._last("stored")) or labelled or self._last("asked")
        if name == "auto":
            may_be_fp8 = (self._last("quantization") or "").startswith(("compressed", "modelopt"))
            name = None if may_be_fp8 and not self._all("layers") else self._last("dtype")
        name = _NAMES.get(name or "", name)
        return name if name in NOMINAL_BITS else None

    def _model_rows(self) -> list[re.Match[str]]:
        """The rows of the layer table that hold the language model's attention."""
        rows = [row for row in self._all("layers") if not SIDE_BACKEND.search(row[1])]
        # One row lists all modules with the same backend, so it can hold the model's and an encoder's.
        decoding = [row for row in rows if not all(map(_ENCODER.search, re.split(r", (?=\D)", row[3] or "")))]
        return decoding or rows

    def _backend(self) -> str | None:
        names = [row[1] for row in self._model_rows()]
        names += [match[1] or match[2] for match in self._all("backend")]
        asked = (self.value_of("--attention-backend") or "").upper()
        if _OWN_NAMES.get(asked) in names or asked in names:
            return asked
        return next((name for name in names if not SIDE_BACKEND.search(name)), None)

    def counters(self, text: str) -> Counters:
        samples = Samples(text, "vllm:")
        usage, queries = samples.highest("kv_cache_usage_perc"), samples.total("prefix_cache_queries_total")
        sleep = samples.each("engine_sleep_state")
        web = Samples(text, "http_")
        refused = web.total_where("requests_total", method="POST", status="4xx", handler=_WORK_ROUTE)
        if usage is None:
            # With --disable-log-stats only the web server counts, and a probe can wait behind any backlog.
            return Counters(progress=(web.total_where("requests_total", method="POST", status="2xx"),))
        counters = Counters(
            cache_usage=usage,
            running=samples.total("num_requests_running"),
            waiting=samples.total("num_requests_waiting"),
            requests=samples.total("request_success_total"),
            prefix_queries=queries,
            prefix_hits=samples.total("prefix_cache_hits_total"),
            preemptions=samples.total("num_preemptions_total"),
            evicted_tokens=self._evicted_tokens(samples),
            refused=refused,
            # A long prompt yields no token for a while, but takes more blocks at each step.
            progress=(
                usage,
                queries,
                *map(samples.total, ("prompt_tokens_total", "generation_tokens_total")),
            ),
            asleep=any(labels.get("sleep_state") == "awake" and not value for labels, value in sleep),
        )
        return self._with_lengths(counters, text)

    def _evicted_tokens(self, samples: Samples) -> float | None:
        """An estimate, from the sample of blocks that --kv-cache-metrics follows until they are used anew."""
        followed, configs = (
            samples.total("kv_block_lifetime_seconds_count"),
            samples.each("cache_config_info"),
        )
        config = configs[0][0] if configs else {}
        size, blocks = whole(config.get("block_size")), whole(config.get("num_gpu_blocks"))
        if followed is None or not (size and blocks) or config.get("enable_prefix_caching") != "True":
            return None
        if abs(blocks * size - (self._count("tokens") or 0)) > size:
            return None  # layers of several kinds share the pool, so a block is no fixed number of tokens
        rate = float(self.value_of("--kv-cache-metrics-sample") or _USUAL_SAMPLE)
        # vLLM also counts each request's last, partly filled block, which was never cached.
        cached = followed / rate - (samples.total("request_success_total") or 0)
        self._most_evicted = max(self._most_evicted, cached * size)
        return self._most_evicted

    def may_probe(self, clients_wait: Callable[[], bool]) -> bool:
        """Older releases take the probe's block from a cached prefix, so there it needs a reason."""
        releases = [release(f"{match[1]}.{match[2]}") for match in self._all("release")]
        is_harmless = all(each in history.EMPTY_BLOCKS_REUSED_FIRST for each in releases)
        return bool(self.routes) and (is_harmless or clients_wait())

    def is_paused(self, ask: Ask) -> bool:
        """No metric tells of /pause. A server that lacks these routes cannot be paused, and is asked once."""
        replies = {name: ask(f"/{name}") for name in self._pause_routes}
        self._pause_routes = [name for name, reply in replies.items() if reply.status != 404]
        return any(reply.at(name) is True for name, reply in replies.items())


MONITOR = VllmMonitor
