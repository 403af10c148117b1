"""What vLLM makes of a request before it loads anything: types, attention backend, block and batch sizes."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Request, Resolved
from kvserve.backends.vllm import history, kernels, rocm
from kvserve.backends.vllm.adapters import Lora, lora_of
from kvserve.backends.vllm.kernels import BLACKWELL, BLACKWELL_12, DENSE, FLASH_4, HOPPER, MLA, SPARSE, Case
from kvserve.backends.vllm.media import Media, attends_both_ways, media_of
from kvserve.backends.vllm.placement import Loaded, Offload, offload_of, stages_of
from kvserve.backends.vllm.scheduler import Batch, batch_limits, default_batch
from kvserve.backends.vllm.speculation import Drafting, drafting_of
from kvserve.core.findings import Changes
from kvserve.core.names import NOMINAL_BITS, parse_precision
from kvserve.core.releases import ALL_RELEASES
from kvserve.model.description import Attention
from kvserve.model.quirks import Quirk

TYPES = {
    **dict.fromkeys(("fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), ALL_RELEASES),
    **dict.fromkeys(
        ("int8_per_token_head", "fp8_per_token_head", "nvfp4", *kernels.TURBOQUANT), history.PER_TOKEN_TYPES
    ),
    "int4_per_token_head": history.INT4_TYPE,
    "nvfp4_4over6": history.NVFP4_4OVER6_TYPE,
    "nvfp4_ds_mla": history.NVFP4_MLA_TYPE,
    "ultraquant_4bit": history.ULTRAQUANT_TYPE,
    **dict.fromkeys(("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"), history.OCTAVE_TYPES),
    "mxfp4_mla": history.MXFP4_MLA_TYPE,
}
"""The quantized types of config/cache.py, each with the release that brought it."""

ARGS = "backends.vllm.args"
BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
SPARSE_BLOCK = 64
"""The indexer of sparse MLA reads no other block size, whichever backend attends."""

_INDEXED_BLOCK = 128

# FLASHMLA_SPARSE takes `fp8` and refuses `fp8_e4m3`; every other backend takes both.
_SPELLINGS = {"f16": "float16", "bf16": "bfloat16", "f32": "auto", "fp8_e4m3": "fp8"}
_DTYPES = {"half": "f16", "float16": "f16", "bfloat16": "bf16", "float": "f32", "float32": "f32"}
_STATE_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Run(Resolved):
    flags: Passed
    """For findings that name a passed flag, and fixes that drop one."""
    dtype: str
    backend: str | None
    skipped: frozenset[int]
    base_block: int
    caches_prefixes: bool
    keeps_windows: bool
    keeps_every_state: bool
    conv_dtype: str
    ssm_dtype: str | None
    default_batch: Batch
    chunk: int | None
    is_async: bool
    is_eager: bool
    is_extensible: bool
    fraction: float
    blocks_override: int | None
    offload_bytes: int
    quantizes_on_load: bool
    stages: tuple[range, ...]
    offload: Offload
    drafting: Drafting | None
    lora: Lora | None
    media: Media
    loaded: tuple[Loaded, ...] = ()
    least_chunk: int = 0
    """These two follow from all the rest, and memory.py fills them in."""

    @property
    def tensor(self) -> int:
        return self.request.options.parallel.tensor if self.request.gpus else 1

    @property
    def shards(self) -> int:
        """The GPUs that share out the cache of one request."""
        return self.request.options.parallel.context

    def batch(self, context: int) -> Batch:
        return batch_limits(self.request.options, self.default_batch, self.chunk, context, self.least_chunk)


def resolve(request: Request, k: str, v: str) -> Run:
    passed, chunk = request.passed, request.options.chunked_prefill
    dtype, backend = model_dtype(request), attention_backend(request, k)
    drafting = drafting_of(request, passed)
    return Run(
        request,
        k,
        v,
        flags=passed,
        dtype=dtype,
        backend=backend,
        skipped=skipped_layers(request, k),
        base_block=_base_block(request, backend),
        caches_prefixes=caches_prefixes(request),
        keeps_windows=_keeps_windows(request),
        keeps_every_state=_keeps_every_state(request),
        conv_dtype=_STATE_DTYPES.get(passed.value("--mamba-cache-dtype") or "", dtype),
        ssm_dtype=_ssm_dtype(request),
        default_batch=default_batch(request, is_doubled=passed.value("--performance-mode") == "throughput"),
        chunk=chunk if isinstance(chunk, int) else passed.number("--max-num-batched-tokens"),
        is_async=_is_async(request, drafting),
        is_eager=_is_eager(request),
        is_extensible=is_extensible(request),
        fraction=fraction(request),
        blocks_override=passed.number("--num-gpu-blocks-override"),
        offload_bytes=offload_bytes(request),
        quantizes_on_load=bool(passed.last("--quantization")),
        stages=stages_of(request),
        offload=offload_of(passed),
        drafting=drafting,
        lora=lora_of(request, passed),
        media=media_of(request, passed),
    )


def capabilities(request: Request) -> list[int]:
    """Each kind of NVIDIA GPU once, oldest first, as its compute capability times ten."""
    return sorted({gpu.capability[0] * 10 + gpu.capability[1] for gpu in request.gpus if gpu.capability})


def dtype_flag(request: Request) -> PassedFlag | None:
    return request.passed.last("--dtype")


def passed_dtype(request: Request) -> str | None:
    return _DTYPES.get(request.passed.value("--dtype") or "")


def model_dtype(request: Request) -> str:
    """What the model computes in: vLLM narrows float32, and has no bfloat16 before Ampere."""
    lacks_bf16 = any(gpu < 80 for gpu in capabilities(request))
    if lacks_bf16 and request.model.has(Quirk.VLLM_REFUSES_FLOAT16):
        return passed_dtype(request) or "f32"
    return passed_dtype(request) or ("f16" if lacks_bf16 or request.model.dtype == "f16" else "bf16")


def checkpoint_type(request: Request) -> str | None:
    """The cache type that the checkpoint turns `auto` into."""
    model, method = request.model, request.model.quantization or ""
    # A config that names no method stays at 16 bits. A shape that names none has only left it out.
    is_read = method.startswith("modelopt") or not (method or model.config)
    if method == "compressed-tensors":
        return model.checkpoint_kv if request.release in history.COMPRESSED_TENSORS_CACHE else None
    return model.checkpoint_kv if is_read and request.release in history.CHECKPOINT_CACHE_TYPE else None


def automatic_type(request: Request) -> str:
    model, gpus = request.model, capabilities(request)
    if declared := checkpoint_type(request):
        return declared
    if model.is_compressed:
        return "fp8_e4m3"
    if model.is_sparse and any(gpu in BLACKWELL_12 for gpu in gpus):
        return "fp8_ds_mla"
    if (
        model.has(Quirk.VLLM_FP8_CACHE_ON_BLACKWELL)
        and request.release in history.GLM_FP8_BY_DEFAULT
        and any(g in BLACKWELL for g in gpus)
    ):
        return "fp8_e4m3"
    return model_dtype(request)


def quantized_types(request: Request) -> list[str]:
    return [kind for kind, releases in TYPES.items() if request.release in releases]


def type_names(request: Request) -> list[str]:
    """Every value of --kv-cache-dtype in this release."""
    return [
        "auto",
        "bfloat16",
        "fp8",
        *["float16"] * (request.release in history.FLOAT16_NAME),
        *quantized_types(request),
    ]


def own_spelling(request: Request, kind: str) -> str:
    """The value of --kv-cache-dtype that kvserve writes for this type."""
    name, automatic = _SPELLINGS.get(kind, kind), automatic_type(request)
    # Older releases want to be told that a compressed cache is FP8.
    if kind != automatic or request.model.is_compressed:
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
    variable = (
        None
        if request.release in history.ATTENTION_VARIABLES_IGNORED
        else request.options.env.get(BACKEND_VARIABLE)
    )
    name = str(request.options.attention_backend or (configured and configured[1]) or variable or "auto")
    return None if name.lower() == "auto" else name.upper()


def skipped_layers(request: Request, kind: str) -> frozenset[int]:
    """The layers that stay at 16 bits under a quantized cache."""
    layers, listed = request.model.layers, request.options.kv_cache.skip_layers
    if NOMINAL_BITS[kind] >= 16 or request.release not in history.SKIP_LAYERS or request.model.is_mla:
        return frozenset()
    numbers = {number for number in listed if isinstance(number, int) and number < len(layers)}
    if "sliding_window" in listed:
        windows = enumerate(layer.attention for layer in layers)
        numbers |= {at for at, each in windows if each and each.window and not each.chunked}
    if kind in kernels.TURBOQUANT and not request.model.is_recurrent:
        numbers |= {*range(len(layers))[:2], *range(len(layers))[-2:]}
    return frozenset(numbers)


def needs_layer_numbers(request: Request, kind: str) -> bool:
    """Beside TurboQuant, earlier releases stop at a name among the skipped layers."""
    is_early = kind in kernels.TURBOQUANT and request.release not in history.TURBOQUANT_SKIPS_BY_NAME
    return is_early and "sliding_window" in request.options.kv_cache.skip_layers


def has_image_prefix(request: Request) -> bool:
    is_dropped = (
        request.options.model.vision == "off" and request.release in history.TEXT_ONLY_DROPS_IMAGE_PREFIX
    )
    return attends_both_ways(request) and not is_dropped


def _model_backend(request: Request, gpu: int, cache: str) -> str | None:
    """Gemma 4's two head sizes must share a backend, and only FlashAttention 4 lets vLLM choose freely."""
    model, release = request.model, request.release
    if not model.has(Quirk.TWO_HEAD_SIZES) or len({attention.head_dim for attention in model.attentions}) < 2:
        return None
    if gpu in FLASH_4 and release in history.FLASH_4_TAKES_TWO_HEAD_SIZES:
        return None
    return (
        kernels.FLASHINFER if cache == "nvfp4" and release in history.TWO_HEAD_SIZES_NVFP4 else kernels.TRITON
    )


@dataclass(frozen=True)
class Pick:
    case: Case
    forced: str | None
    target: rocm.Target | None = None

    @property
    def backend(self) -> str | None:
        if self.target:
            return rocm.select(self.target, self.case, self.forced)
        return kernels.select(self.case, self.forced)


def _attention_kind(attention: Attention) -> str:
    return SPARSE if attention.sparse else MLA if attention.is_mla else DENSE


def given_block(request: Request) -> int | None:
    size = request.options.kv_cache.block_size
    return size if isinstance(size, int) else None


def devices(request: Request, forced: str | None) -> list[tuple[int, rocm.Target | None]]:
    """Each kind of GPU for whose backends there are rules: a compute capability, or else an AMD target."""
    nvidia = capabilities(request) if forced in (None, *kernels.KERNELS) else ()
    amd = (
        rocm.targets(request, has_connector=has_connector(request)) if forced in (None, *rocm.KERNELS) else ()
    )
    return [*((gpu, None) for gpu in nvidia), *((0, target) for target in amd)]


def picks(request: Request, kind: str) -> list[Pick]:
    """The selector's question for each kind of GPU and layer, the quantized layers first."""
    forced, cache, model = forced_backend(request), spelling(request, kind), request.model
    # A compressed model brings its own kernels.
    if model.is_compressed:
        return []
    forced = rocm.binding(forced, cache) if rocm.is_used(request) else forced
    layers = dict.fromkeys((attention, cache) for attention in model.attentions)
    if skipped := skipped_layers(request, kind):
        numbered = sorted(enumerate(model.layers), key=lambda pair: pair[0] in skipped)
        layers = dict.fromkeys(
            (layer.attention, "auto" if at in skipped else cache) for at, layer in numbered if layer.attention
        )
    # Up to 0.17 the block size of an MLA model was overwritten before it could count.
    block = (
        given_block(request) if request.release in history.BACKEND_CHOOSES_BLOCK or not model.is_mla else None
    )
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
            target,
        )
        for gpu, target in devices(request, forced)
        for attention, name in layers
    ]


def attention_backend(request: Request, kind: str) -> str | None:
    """The one that the quantized layers get; None where that is not known or not the same everywhere."""
    if not request.gpus:
        return None if request.model.is_mla or not request.model.layers else "CPU_ATTN"
    forced, each = forced_backend(request), picks(request, kind)
    if forced and all(pick.forced for pick in each):
        return forced
    names = {pick.backend for pick in each if pick.case.cache == each[0].case.cache}
    # On these GPUs later releases split image and text tokens over two backends.
    is_split = any(pick.case.image_prefix and pick.case.gpu in FLASH_4 for pick in each)
    return (
        names.pop()
        if len(names) == 1 and not (is_split and request.release in history.SPLITS_IMAGE_ATTENTION)
        else None
    )


def _base_block(request: Request, backend: str | None) -> int:
    """The block size before recurrent state or skipped layers raise it."""
    given, model = given_block(request), request.model
    if not request.gpus:
        return given or 128
    if backend in rocm.KERNELS and rocm.is_used(request) and request.release in history.ROCM_SELECTOR:
        return given or (
            _INDEXED_BLOCK if model.has_indexer and not model.is_mla else rocm.KERNELS[backend].default_block
        )
    multiple = kernels.KERNELS[backend].block if backend in kernels.KERNELS else 16
    if request.release not in history.BACKEND_CHOOSES_BLOCK and model.is_mla:
        if not forced_backend(request) and any(gpu in HOPPER for gpu in capabilities(request)):
            multiple = 64
        if model.is_sparse:
            return SPARSE_BLOCK
        return (given or 16) if (given or 16) % multiple == 0 or multiple == 16 else max(multiple, 64)
    if model.has_indexer and not model.is_mla:
        return given or _INDEXED_BLOCK
    default = 64 if request.release in history.DEFAULT_BLOCK_64 or model.is_sparse else 16
    return given or max(default, multiple)


def stored_type(kind: str, backend: str | None) -> str:
    """Two sparse backends turn a plain FP8 cache into DeepSeek's packed one."""
    is_packed = backend in (kernels.FLASHMLA_SPARSE, kernels.SPARSE_SM120) and kind == "fp8_e4m3"
    return "fp8_ds_mla" if is_packed else kind


def is_packed(request: Request) -> bool:
    """Whether a compressed model gets the pages of compressed.py. Other kernels have other pages."""
    gpus = capabilities(request)
    is_usual = forced_backend(request) in (None, kernels.FLASHMLA_SPARSE, "FLASHMLA_SPARSE_DSV4")
    has_kernel = bool(gpus) and all(gpu in HOPPER or gpu in BLACKWELL for gpu in gpus)
    return is_usual and has_kernel and _keeps_windows(request)


def _is_async(request: Request, drafting: Drafting | None) -> bool:
    if switch := request.passed.last("--async-scheduling"):
        return bool(request.gpus) and not switch.is_negated
    waits = drafting and drafting.method == "ngram" and request.release not in history.NGRAM_IS_ASYNC
    return bool(request.gpus) and not waits


def _is_eager(request: Request) -> bool:
    level = request.passed.last("--optimization-level", "-O", "-O0")
    return request.passed.is_on("--enforce-eager") or bool(level and (level.value or level.name[2:]) == "0")


def caches_prefixes(request: Request) -> bool:
    """Gated-delta layers could not resume from a prefix before 0.15."""
    states = (layer.state for layer in request.model.layers if layer.state)
    is_ignored = request.release not in history.GATED_DELTA_PREFIXES and any(
        state.kind != "mamba" for state in states
    )
    return request.options.kv_cache.prefix_caching and not is_ignored


def _keeps_windows(request: Request) -> bool:
    """Whether local layers keep only their window. That needs the hybrid cache manager."""
    is_off = request.options.kv_cache.full_window or (
        has_connector(request) and request.release in history.OFFLOAD_DROPS_WINDOWS
    )
    return request.model.is_recurrent or not is_off


def has_connector(request: Request) -> bool:
    return bool(offload_bytes(request) or request.passed.last("--kv-transfer-config"))


def offload_bytes(request: Request) -> int:
    return request.options.kv_cache.given_offload if request.gpus and caches_prefixes(request) else 0


def without(request: Request, *, backend: bool = False, block: bool = False) -> Request:
    """The same request, with the forced backend or the given block size taken out."""
    options = request.options
    if block:
        cache = replace(options.kv_cache, block_size="auto")
        options = replace(options, kv_cache=cache)
    if backend:
        options = replace(options, attention_backend="auto")
    return replace(request, options=options)


def _ssm_dtype(request: Request) -> str | None:
    state = next((layer.state for layer in request.model.layers if layer.state), None)
    if state is None:
        return None
    passed = _STATE_DTYPES.get(request.passed.value("--mamba-ssm-cache-dtype") or "")
    is_wide = request.model.has(Quirk.VLLM_FLOAT32_STATE) and request.release in history.FLOAT32_STATE
    return passed or state.ssm_dtype or ("f32" if is_wide else None)


def _keeps_every_state(request: Request) -> bool:
    """Mamba's prefix caching kept the state at the end of every block, until 0.28 changed the default."""
    mode = request.passed.value("--mamba-cache-mode")
    is_aligned = request.release in history.ALIGNED_STATE_BY_DEFAULT or (
        request.options.speculation.chosen and request.release in history.DRAFTS_ALIGN_STATE
    )
    is_asked = mode == "all" if mode in ("all", "align") else not is_aligned
    is_mamba = any(layer.state and layer.state.kind == "mamba" for layer in request.model.layers)
    return (
        is_asked
        and is_mamba
        and caches_prefixes(request)
        and request.release not in history.STATE_CHECKPOINTS
    )


def is_extensible(request: Request) -> bool:
    """From 0.34 the cache is sized after warm-up from what is really free, and the fraction is only a cap."""
    switch = request.passed.last("--enable-extensible-kv-cache")
    is_fixed = request.options.kv_cache.size or request.passed.last("--num-gpu-blocks-override")
    is_off = switch and switch.is_negated
    return bool(request.gpus) and request.release in history.EXTENSIBLE_CACHE and not is_fixed and not is_off


def fraction(request: Request) -> float:
    default = 1.0 if is_extensible(request) else 0.92 if request.release in history.FRACTION_92 else 0.9
    return request.options.memory_fraction or default


def sizes_cpu_cache_by_variable(request: Request) -> bool:
    """Before 0.20 the CPU build read only VLLM_CPU_KVCACHE_SPACE, in whole GiB."""
    return not request.gpus and request.release not in history.CPU_CACHE_BY_FLAG


def dropping(request: Request, flag: PassedFlag) -> Changes:
    return {ARGS: request.passed.words_without(flag)}


def unforcing(request: Request) -> Changes:
    changes: dict[str, object] = {"backends.vllm.attention_backend": None}
    if BACKEND_VARIABLE in request.options.env:
        changes[f"backends.vllm.env.{BACKEND_VARIABLE}"] = None
    configured = attention_config(request, "backend")
    return {**changes, **dropping(request, configured[0])} if configured else changes
