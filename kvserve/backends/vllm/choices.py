"""What vLLM makes of a request before it loads anything: types, attention backend, block and batch sizes."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import kernels
from kvserve.backends.vllm.kernels import BLACKWELL, BLACKWELL_12, DENSE, FLASH_4, HOPPER, MLA, SPARSE, Case
from kvserve.core.names import NOMINAL_BITS, parse_precision
from kvserve.core.units import GIB
from kvserve.model.description import Attention

TYPES_SINCE = {
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), "0"),
    **dict.fromkeys(("int8_per_token_head", "fp8_per_token_head", "nvfp4", *kernels.TURBOQUANT), "0.20"),
    "int4_per_token_head": "0.25",
    "nvfp4_4over6": "0.28",
    "nvfp4_ds_mla": "0.30",
    "ultraquant_4bit": "0.32",
    **dict.fromkeys(("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"), "0.33"),
    "mxfp4_mla": "0.35",
}
"""The quantized types of config/cache.py, each with the release that brought it."""

BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
SPARSE_BLOCK = 64
"""The indexer of sparse MLA reads no other block size, whichever backend attends."""

# FLASHMLA_SPARSE takes `fp8` and refuses `fp8_e4m3`; every other backend takes both.
_SPELLINGS = {"f16": "float16", "bf16": "bfloat16", "f32": "auto", "fp8_e4m3": "fp8"}
_DTYPES = {"half": "f16", "float16": "f16", "bfloat16": "bf16", "float": "f32", "float32": "f32"}
_UNSTABLE_IN_FLOAT16 = ("gemma2", "gemma3", "glm4")


def capabilities(request: Request) -> list[int]:
    """Each kind of NVIDIA GPU once, oldest first, as its compute capability times ten."""
    return sorted({gpu.capability[0] * 10 + gpu.capability[1] for gpu in request.gpus if gpu.capability})


def passed_dtype(request: Request) -> str | None:
    return _DTYPES.get(request.passed.value("--dtype") or "")


def model_dtype(request: Request) -> str:
    """What the model computes in: vLLM narrows float32, and has no bfloat16 before Ampere."""
    lacks_bf16 = any(gpu < 80 for gpu in capabilities(request))
    if lacks_bf16 and request.model.family in _UNSTABLE_IN_FLOAT16:
        return passed_dtype(request) or "f32"
    return passed_dtype(request) or ("f16" if lacks_bf16 or request.model.dtype == "f16" else "bf16")


def checkpoint_type(request: Request) -> str | None:
    """The cache type that the checkpoint turns `auto` into."""
    model, method = request.model, request.model.quantization or ""
    # A config that names no method stays at 16 bits. A shape that names none has only left it out.
    is_read = method.startswith("modelopt") or not (method or model.config)
    since = "0.15" if method == "compressed-tensors" else "0.14" if is_read else None
    return model.checkpoint_kv if since and request.release.at_least(since) else None


def automatic_type(request: Request) -> str:
    model, gpus = request.model, capabilities(request)
    if declared := checkpoint_type(request):
        return declared
    if model.is_sparse and any(gpu in BLACKWELL_12 for gpu in gpus):
        return "fp8_ds_mla"
    if (
        model.family == "glm_moe_dsa"
        and request.release.at_least("0.32")
        and any(g in BLACKWELL for g in gpus)
    ):
        return "fp8_e4m3"
    return model_dtype(request)


def quantized_types(request: Request) -> list[str]:
    return [kind for kind, since in TYPES_SINCE.items() if request.release.at_least(since)]


def type_names(request: Request) -> list[str]:
    """Every value of --kv-cache-dtype in this release."""
    return [
        "auto",
        "bfloat16",
        "fp8",
        *["float16"] * request.release.at_least("0.18"),
        *quantized_types(request),
    ]


def own_spelling(request: Request, kind: str) -> str:
    """The value of --kv-cache-dtype that kvserve writes for this type."""
    name, automatic = _SPELLINGS.get(kind, kind), automatic_type(request)
    if kind != automatic:
        return name
    if NOMINAL_BITS[kind] < 16:
        return "auto" if request.options.wanted_types == ("auto", "auto") else name
    # Some checkpoints set the cache type layer by layer, and only a name overrules that.
    is_named = request.model.checkpoint_kv and request.gpus and kernels.takes_name(request.release, name)
    return name if is_named else "auto"


def spelling(request: Request, kind: str) -> str:
    """The name that the attention backends get to see for this type."""
    name, passed = own_spelling(request, kind), request.passed.value("--kv-cache-dtype")
    with suppress(ValueError):
        meant = parse_precision(passed) if passed and passed != "auto" else None
        if passed and meant and (meant == kind or NOMINAL_BITS.get(meant) == NOMINAL_BITS[kind] == 16):
            return passed
    is_resolved = name == "auto" and NOMINAL_BITS[kind] < 16 and kind != "fp8_ds_mla"
    return kind if is_resolved else name


def attention_config(request: Request, field: str) -> tuple[PassedFlag, object] | None:
    """One field of --attention-config, dotted or in its JSON, with the flag that gives it."""
    if flag := request.passed.last(f"--attention-config.{field}"):
        return flag, flag.value
    if flag := request.passed.last("--attention-config"):
        with suppress(ValueError, RecursionError, KeyError, TypeError):
            return flag, json.loads(flag.value)[field]
    return None


def forced_backend(request: Request) -> str | None:
    configured = attention_config(request, "backend")
    variable = None if request.release.at_least("0.15") else request.options.env.get(BACKEND_VARIABLE)
    name = str(request.options.attention_backend or (configured and configured[1]) or variable or "auto")
    return None if name.lower() == "auto" else name.upper()


def skipped_layers(request: Request, kind: str) -> frozenset[int]:
    """The layers that stay at 16 bits under a quantized cache."""
    layers, listed = request.model.layers, request.options.kv_cache.skip_layers
    if NOMINAL_BITS[kind] >= 16 or not request.release.at_least("0.19") or request.model.is_mla:
        return frozenset()
    numbers = {number for number in listed if isinstance(number, int) and number < len(layers)}
    if "sliding_window" in listed:
        windows = enumerate(layer.attention for layer in layers)
        numbers |= {at for at, each in windows if each and each.window and not each.chunked}
    if kind in kernels.TURBOQUANT and not request.model.is_recurrent:
        numbers |= {*range(len(layers))[:2], *range(len(layers))[-2:]}
    return frozenset(numbers)


def has_image_prefix(request: Request) -> bool:
    model = request.model
    if not model.multimodal or (
        request.passed.is_on("--language-model-only") and request.release.at_least("0.27")
    ):
        return False
    return model.family == "gemma3" or model.config.get("use_bidirectional_attention") == "vision"


def _model_backend(request: Request, gpu: int, cache: str) -> str | None:
    """Gemma 4's two head sizes must share a backend, and only FlashAttention 4 lets vLLM choose freely."""
    model, release = request.model, request.release
    if model.family != "gemma4" or len({attention.head_dim for attention in model.attentions}) < 2:
        return None
    if gpu in FLASH_4 and release.at_least("0.24"):
        return None
    return kernels.FLASHINFER if cache == "nvfp4" and release.at_least("0.35") else kernels.TRITON


@dataclass(frozen=True)
class Pick:
    case: Case
    forced: str | None

    @property
    def backend(self) -> str | None:
        return kernels.select(self.case, self.forced)


def _attention_kind(attention: Attention) -> str:
    return SPARSE if attention.sparse else MLA if attention.is_mla else DENSE


def given_block(request: Request) -> int | None:
    size = request.options.kv_cache.block_size
    return size if isinstance(size, int) else None


def picks(request: Request, kind: str) -> list[Pick]:
    """The selector's question for each kind of GPU and layer, the quantized layers first."""
    forced, cache, model = forced_backend(request), spelling(request, kind), request.model
    if forced and forced not in kernels.KERNELS:
        return []
    layers = dict.fromkeys((attention, cache) for attention in model.attentions)
    if skipped := skipped_layers(request, kind):
        numbered = sorted(enumerate(model.layers), key=lambda pair: pair[0] in skipped)
        layers = dict.fromkeys(
            (layer.attention, "auto" if at in skipped else cache) for at, layer in numbered if layer.attention
        )
    # Up to 0.17 the block size of an MLA model was overwritten before it could count.
    block = given_block(request) if request.release.at_least("0.18") or not model.is_mla else None
    dtype, image_prefix, tensor = (
        model_dtype(request),
        has_image_prefix(request),
        request.options.parallel.tensor,
    )
    return [
        Pick(
            Case(
                *(request.release, gpu, _attention_kind(attention), attention.head_dim, name, dtype),
                *(attention.sinks, block, attention.heads // tensor, image_prefix),
            ),
            forced or _model_backend(request, gpu, cache),
        )
        for gpu in capabilities(request)
        for attention, name in layers
    ]


def attention_backend(request: Request, kind: str) -> str | None:
    """The one that the quantized layers get; None where that is not known or not the same everywhere."""
    if not request.gpus:
        return None if request.model.is_mla or not request.model.layers else "CPU_ATTN"
    if forced := forced_backend(request):
        return forced
    each = picks(request, kind)
    names = {pick.backend for pick in each if pick.case.cache == each[0].case.cache}
    # On these GPUs later releases split image and text tokens over two backends.
    is_split = any(pick.case.image_prefix and pick.case.gpu in FLASH_4 for pick in each)
    return names.pop() if len(names) == 1 and not (is_split and request.release.at_least("0.24")) else None


def base_block(request: Request, backend: str | None) -> int:
    """The block size before recurrent state or skipped layers raise it."""
    given, model = given_block(request), request.model
    if not request.gpus:
        return given or 128
    multiple = kernels.KERNELS[backend].block if backend in kernels.KERNELS else 16
    if not request.release.at_least("0.18") and model.is_mla:
        if not forced_backend(request) and any(gpu in HOPPER for gpu in capabilities(request)):
            multiple = 64
        if model.is_sparse:
            return SPARSE_BLOCK
        return (given or 16) if (given or 16) % multiple == 0 or multiple == 16 else max(multiple, 64)
    default = 64 if request.release.at_least("0.34") or model.is_sparse else 16
    return given or max(default, multiple)


def stored_type(kind: str, backend: str | None) -> str:
    """Two sparse backends turn a plain FP8 cache into DeepSeek's packed one."""
    is_packed = backend in (kernels.FLASHMLA_SPARSE, kernels.SPARSE_SM120) and kind == "fp8_e4m3"
    return "fp8_ds_mla" if is_packed else kind


@dataclass(frozen=True)
class Batch:
    tokens: int
    """--max-num-batched-tokens"""
    requests: int
    """--max-num-seqs"""


def default_batch(request: Request) -> Batch:
    split = request.options.parallel
    if not request.gpus:
        return Batch(2048 * split.tensor * split.pipeline, 128 * split.tensor * split.pipeline)
    gpu = request.gpus[0]
    memory, name = gpu.nominal_bytes or gpu.total_bytes or 0, gpu.name.lower()
    if memory >= 160 * GIB and request.release.at_least("0.28"):
        batch = Batch(16384, 1024)
    elif memory >= 70 * GIB and "a100" not in name and "gb10" not in name:
        batch = Batch(8192, 1024)
    else:
        batch = Batch(2048, 256)
    is_doubled = request.passed.value("--performance-mode") == "throughput"
    return Batch(batch.tokens * 2, batch.requests * 2) if is_doubled else batch


def given_chunk(request: Request) -> int | None:
    chunk = request.options.chunked_prefill
    return chunk if isinstance(chunk, int) else request.passed.number("--max-num-batched-tokens")


def batch_limits(request: Request, context: int) -> Batch:
    options, default, chunk = request.options, default_batch(request), given_chunk(request)
    requests = options.max_requests or max(
        options.concurrency, min(default.requests, chunk or default.requests)
    )
    whole = context if options.chunked_prefill == "off" else 0
    return Batch(chunk or max(min(max(default.tokens, whole), requests * context), requests), requests)


def is_eager(request: Request) -> bool:
    level = request.passed.last("--optimization-level", "-O", "-O0")
    return request.passed.is_on("--enforce-eager") or bool(level and (level.value or level.name[2:]) == "0")


def caches_prefixes(request: Request) -> bool:
    """Gated-delta layers could not resume from a prefix before 0.15."""
    states = (layer.state for layer in request.model.layers if layer.state)
    is_ignored = not request.release.at_least("0.15") and any(state.kind != "mamba" for state in states)
    return request.options.kv_cache.prefix_caching and not is_ignored


def keeps_windows(request: Request) -> bool:
    """Whether local layers keep only their window. That needs the hybrid cache manager."""
    has_connector = offload_bytes(request) or request.passed.last("--kv-transfer-config")
    is_off = request.options.kv_cache.full_window or (has_connector and not request.release.at_least("0.22"))
    return request.model.is_recurrent or not is_off


def offload_bytes(request: Request) -> int:
    return request.options.kv_cache.given_offload if request.gpus and caches_prefixes(request) else 0


def without(request: Request, *, backend: bool = False, block: bool = False) -> Request:
    """The same request, with the forced backend or the given block size taken out."""
    options = request.options
    if block:
        cache = options.kv_cache.model_copy(update={"block_size": "auto"})
        options = options.model_copy(update={"kv_cache": cache})
    if backend:
        options = options.model_copy(update={"attention_backend": "auto"})
    return replace(request, options=options)
