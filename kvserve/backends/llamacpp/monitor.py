"""Reading llama-server. No endpoint tells the cache's types or place, so most comes from the log."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

from kvserve.backends.contract.monitor import (
    COMPLETIONS,
    EMBEDDINGS,
    FLAG_FIX,
    PORT_FIX,
    RERANK,
    SHRINK,
    Ask,
    Monitor,
    Samples,
)
from kvserve.backends.llamacpp.slots import slots_in
from kvserve.backends.llamacpp.spellings import SPECULATION_TYPES
from kvserve.core.observation import Buffers, Counters, LoggedRequest, Observed
from kvserve.core.starts import Room, Shortage
from kvserve.core.units import MIB

_NAMES = {"f8_e4m3": "fp8_e4m3"}
# With these the user puts work on the CPU, and the graph's splits no longer tell where attention runs.
_CPU_ON_PURPOSE = (
    *("-nkvo", "--no-kv-offload", "--offload-kqv", "-ot", "--override-tensor"),
    *("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "-ncffn", "--n-cpu-ffn", "--rpc", "--no-op-offload"),
)
# Every GPU build has attention kernels for these, so further splits come from other operations.
_USUAL_PAIRS = (("f16", "f16"), ("q8_0", "q8_0"))
_REFETCH = "The file is damaged or no GGUF; download it again."
_METAL_IS_FULL = "kIOGPUCommandBufferCallbackErrorOutOfMemory"
_ALLOCATION_FAILED = "cudaMalloc failed|failed to allocate|insufficient memory|ErrorOutOfDeviceMemory"
_IN_HOST_RAM = re.compile(r"ggml_aligned_malloc|ggml_backend_cpu|allocate (?:CPU|\w+_Host)|pinned memory")
_DRAFT_LOADS, _MTP_LOADS, _ALL_LOADED = "loading draft model", "creating MTP draft context", "n_slots"
_WEIGHTS_LOAD, _RETRIES = "loading model tensors", "retrying without pipeline parallelism"
LOADING_CUES = (_DRAFT_LOADS, _MTP_LOADS, _ALL_LOADED, _WEIGHTS_LOAD, _RETRIES)
_REQUEST_CUES = ("print_timing: id", "release: id", " eval time =", "stop processing: ", "send_error: ")
# A pattern that begins with plain text is found several times as fast.
_TASK = re.compile(r": id(?:(?<=print_timing: id)|(?<=release: id)) +\d+ \| task (\d+)")
_TIMING = re.compile(r" eval time(?:(?<=(prompt) eval time))? = +[\d.]+ ms / +(\d+) tokens")
_RELEASED = re.compile(r"stop processing: n_(?:tokens|past) = (\d+), truncated = (\d)")
_TOO_LONG = re.compile(
    r"send_error: .{0,200}(?:request|input) (?:\((\d+) tokens\) )?"
    r"(?:exceeds the available|is larger than the max) context"
)


class LlamaServerMonitor(Monitor):
    has_workers = False
    logs_requests = True
    key_variable = "LLAMA_API_KEY"
    recoveries = (*Monitor.recoveries, _RETRIES)
    shortages = (_METAL_IS_FULL, _ALLOCATION_FAILED)
    cues: ClassVar[Sequence[str]] = (*LOADING_CUES, *_REQUEST_CUES)
    patterns: ClassVar = {
        "cache": r"size = +[\d.]+ MiB \( *(\d+) cells, +(\d+) layers, +\d+(?:/(\d+))? seqs\), "
        r"K \((\w+)\): +[\d.]+ MiB, V \((\w+)\)",
        "buffer": r": +(\S+) (model|LoRA|KV|RS) buffer size = +([\d.]+) MiB",
        "working": r": +(\S+) +(compute|output) buffer size = +([\d.]+) MiB",
        "layers": r"offloaded (\d+)/(\d+) layers to GPU",
        "flash": r"llama_context: flash_attn += (\w+)",
        "resolved": r"Flash Attention (?:(?:was auto|not supported), set to )?(enabled|disabled)",
        "splits": r"graph.{0,80}splits = (?:(\d+)(?: / | \(with bs=\d+\), ))?(\d+)",
        "speculation": r"adding speculative implementation '(\S+)'|(no) implementations specified for spec",
        "pool": r"llama_context: n_ctx += (\d+)",
        "slot": r"(?:n_ctx_slot|new slot, n_ctx) = (\d+)",
        "slots": r"(?:n_slots|n_seq_max) += (\d+)",
    }
    phases: ClassVar = {
        "loading model": "loading weights",
        "constructing llama_context": "allocating the cache",
        "warming up the model": "warming up",
    }
    causes: ClassVar = {
        r"V cache (?:quantization )?requires flash_attn": "Set flash_attention: on, or kv_cache.v: f16.",
        r"cache type \w+ with block size \d+ does not divide": (
            "This model's head size rules out that cache type; set kv_cache.precision: 16bit."
        ),
        r"does not support different K": "Give kv_cache.k and kv_cache.v the same type.",
        r"Unsupported cache type|FP8 cache is not supported": "Set kv_cache.precision: q8_0 or f16.",
        _METAL_IS_FULL: f"{SHRINK}; or raise iogpu.wired_limit_mb.",
        _ALLOCATION_FAILED: f"{SHRINK}; or free some memory.",
        r"failed to open GGUF file|Model path does not exist": "Check the path in model.gguf.",
        r"invalid magic characters|not within the file bounds": _REFETCH,
        r"unknown model architecture|unknown pre-tokenizer": "This model needs a newer llama.cpp.",
        r"not available in cache|failed to download model|failed to load model ''": (
            "The model could not be downloaded; check its name and the connection, or name a local file."
        ),
        r"failed to create MTP context": "Remove speculation, or shorten the context.",
        r"failed to (?:load|apply) lora adapter": "Check that model.adapters were made for this model.",
        r"failed to load multimodal model": "Check that the projector in model.vision is this model's.",
        r"couldn't bind HTTP server socket": PORT_FIX,
        r"error: invalid argument|error while handling argument": FLAG_FIX,
    }

    def __init__(self, argv: Sequence[str] = ()) -> None:
        super().__init__(argv)
        self._ending: dict[str, int] = {}
        self._reads_draft = self._has_draft = False
        if self.has_flag("--rerank", "--reranking"):
            self.routes = (RERANK,)
        elif self.has_flag("--embedding", "--embeddings") and self.value_of("--embedding") != "false":
            self.routes = (EMBEDDINGS,)
        if self.value_of("--sleep-idle-seconds") not in (None, "-1"):
            self.metrics_path = None  # a scrape counts as work, and would keep it awake

    def read(self, line: str) -> None:
        line = _message(line)
        if _DRAFT_LOADS in line or _MTP_LOADS in line:
            self._reads_draft = self._has_draft = True
        elif _ALL_LOADED in line:
            self._reads_draft = False
        if self._reads_draft and "buffer size" not in line and "implementation" not in line:
            self._look_for_cause(line)
            return
        if _WEIGHTS_LOAD in line:
            self._found.clear()  # what came before was a trial run of --fit
        elif _RETRIES in line:
            self._known = None  # it gets over that failure to allocate
        super().read(line)

    def _fresh_start(self, data: bytes) -> int | None:
        if (at := data.rfind(_WEIGHTS_LOAD.encode())) < 0:
            return None
        may_be_draft = self._reads_draft or _DRAFT_LOADS.encode() in data or _MTP_LOADS.encode() in data
        return 0 if may_be_draft else data.rfind(b"\n", 0, at) + 1

    def _last_words(self, line: str) -> str:
        return super()._last_words(_message(line))

    def shortage(self, context: int, room: Room) -> Shortage | None:
        found = super().shortage(context, room)
        return None if found and room.gpus and _IN_HOST_RAM.search(found.words) else found

    def keep_clear_of_clients(self, ask: Ask, clients_wait: bool) -> None:
        if any(slot.get("id_task", -1) >= 0 for slot in slots_in(ask)):
            self.routes = ()

    def api_key(self, environment: Mapping[str, str]) -> str | None:
        """llama-server reads a list of keys, with commas between them."""
        key = super().api_key(environment)
        return key if not key or self.value_of("--api-key-file") else key.split(",")[0]

    def observe(self, ask: Ask, model: str) -> Observed:
        context = ask("/props").number_at("default_generation_settings", "n_ctx") or self._count("slot")
        return replace(self._from_log(context), prefix_caching=self._reuses_prefix(ask, model))

    def _reuses_prefix(self, ask: Ask, model: str) -> bool | None:
        """No line or endpoint says so; but a prompt that extends our first one shows it."""
        if self.routes != (COMPLETIONS,) or any(slot.get("is_processing") for slot in slots_in(ask)):
            return None
        reply = self._compute(ask, model, COMPLETIONS)
        computed, length = reply.number_at("timings", "prompt_n"), reply.number_at("usage", "prompt_tokens")
        return None if computed is None or length is None else computed < length

    def _from_log(self, context: int | None) -> Observed:
        cache = next(iter(self._all("cache")), None)
        pool = int(cache[1]) * int(cache[3] or 1) if cache else self._count("pool")
        # The first context is the model's. Later ones predict drafts or encode images.
        fused = self._first("resolved") or self._first("flash")
        return Observed(
            k=_NAMES.get(cache[4], cache[4]) if cache else None,
            v=_NAMES.get(cache[5], cache[5]) if cache else None,
            context=context,
            capacity_tokens=pool,
            concurrency=pool / context if pool and context else None,
            max_requests=self._count("slots"),
            flash_attention={"enabled": True, "1": True, "disabled": False, "0": False}.get(fused or ""),
            attention_on_gpu=self._attention_on_gpu(),
            gpu_layers=self._gpu_layers(),
            weights_bytes=self._fullest("model", "LoRA"),
            kv_bytes=self._fullest("KV", "RS"),
            working_bytes=self._working_bytes(),
            buffers=self._gpu_buffers() or None,
            speculation=self._speculation(),
            has_recurrent_state=bool(self._buffers("RS")) if self._all("buffer") else None,
        )

    def _speculation(self) -> str | None:
        """Of several kinds, the one that takes memory, which comes after those that look up n-grams."""
        found = [match[1] for match in self._all("speculation")]
        known = [method for name in found for method, kind in SPECULATION_TYPES.items() if kind == name]
        return known[-1] if known else "off" if found and not any(found) else None

    def _buffers(self, *kinds: str) -> dict[str, float]:
        """MiB by device, with every kind of host memory as CPU."""
        sizes: dict[str, float] = {}
        # A working buffer is logged each time that it is reserved anew.
        working = {match.group(1, 2): match for match in self._all("working")}
        for name, kind, size in (match.groups() for match in (*self._all("buffer"), *working.values())):
            if kind in kinds:
                on_host = name.startswith(("CPU", "BLAS", "AMX")) or name.endswith("_Host")
                device = "CPU" if on_host else name.partition("_")[0]
                sizes[device] = sizes.get(device, 0) + float(size)
        return sizes

    def _gpu_buffers(self) -> tuple[Buffers, ...]:
        weights, caches = self._buffers("model", "LoRA"), self._buffers("KV", "RS")
        gpus = sorted({*weights, *caches} - {"CPU"}, key=lambda name: (len(name), name))
        return tuple(
            Buffers(round(weights.get(gpu, 0) * MIB), round(caches.get(gpu, 0) * MIB)) for gpu in gpus
        )

    def _fullest(self, *kinds: str) -> int | None:
        sizes = self._buffers(*kinds)
        on_gpus = [size for device, size in sizes.items() if device != "CPU"]
        return round(max(on_gpus or sizes.values()) * MIB) if sizes else None

    def _working_bytes(self) -> int | None:
        return self._fullest("compute", "output") if self._buffers("compute") else None

    def _gpu_layers(self) -> int | str | None:
        # A build that finds no GPU may still claim to have offloaded every layer.
        if set(self._buffers("model")) == {"CPU"}:
            return 0
        for offloaded, total in (match.groups() for match in self._all("layers")):
            return "all" if offloaded == total else int(offloaded)
        return None

    def _attention_on_gpu(self) -> bool | None:
        if self._gpu_layers() == 0:
            return False
        if self._gpu_layers() != "all" or self.has_flag(*_CPU_ON_PURPOSE):
            return None
        if "CPU" in self._buffers("KV") and not self._has_draft:
            return False
        caches = self._all("cache")
        if not (caches and self._all("splits")):
            return None
        for_prompts, splits = self._all("splits")[0].groups()
        # The input and each GPU make one split; a layer whose attention goes to the CPU adds two.
        extra = int(splits) - len({"CPU", *self._buffers("model")})
        if extra <= 0:
            return True
        # Weights in host RAM are sent to the GPU for a prompt, so there the two counts differ.
        has_other_cause = for_prompts not in (None, splits) or caches[0].group(4, 5) in _USUAL_PAIRS
        return None if has_other_cause or extra < 2 * sum(int(cache[2]) for cache in caches) else False

    def logged_request(self, line: str) -> LoggedRequest | None:
        """One thread prints a request's timings and frees its slot, in an order that differs by release."""
        if "send_error" in line and (refusal := _TOO_LONG.search(line)):
            return LoggedRequest(int(refusal[1] or 0), is_refused=True)
        if ": id " in line and (task := _TASK.search(line)) and self._ending.get("task") != int(task[1]):
            self._ending = {"task": int(task[1])}
        ending = self._ending
        if "eval time" in line:
            for kind, tokens in _TIMING.findall(line):
                ending[kind or "output"] = int(tokens)
        if "stop processing" in line and (released := _RELEASED.search(line)):
            ending["held"], ending["cut"] = int(released[1]), int(released[2])
        if not ("held" in ending and "prompt" in ending and "output" in ending):
            return None
        self._ending, computed = {}, ending["prompt"]
        # The last token of an answer is never computed, so the slot does not hold it.
        prompt = max(computed, ending["held"] - max(0, ending["output"] - 1))
        return LoggedRequest(prompt, ending["output"], prompt - computed, is_cut=bool(ending["cut"]))

    def counters(self, text: str) -> Counters:
        samples = Samples(text, "llamacpp:")
        cached, computed = samples.total("prompt_tokens_cached_total"), samples.total("prompt_tokens_total")
        return Counters(
            running=samples.total("requests_processing"),
            waiting=samples.total("requests_deferred"),
            prefix_queries=None if cached is None or computed is None else cached + computed,
            prefix_hits=cached,
            progress=(computed, samples.total("n_decode_total"), samples.total("tokens_predicted_total")),
        )


def _message(line: str) -> str:
    if line.startswith('{"type":"log"'):
        with suppress(ValueError, KeyError):
            return str(json.loads(line)["msg"])
    return line


MONITOR = LlamaServerMonitor
