"""The attention backend that vLLM selects for a request, and the block size that follows from it."""

import json
from contextlib import suppress
from dataclasses import replace

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Request
from kvserve.backends.vllm import history, kernels, rocm
from kvserve.backends.vllm.cache_types import capabilities, model_dtype, skipped_layers, spelling
from kvserve.backends.vllm.kernels import DENSE, FLASH_4, HOPPER, MLA, SPARSE, Case
from kvserve.backends.vllm.media import attends_both_ways
from kvserve.backends.vllm.prefixes import has_connector
from kvserve.core.records import record
from kvserve.model.description import Attention
from kvserve.model.quirks import Quirk

BACKEND_VARIABLE = "VLLM_ATTENTION_BACKEND"
SPARSE_BLOCK = 64
"""The indexer of sparse MLA reads no other block size, whichever backend attends."""

_INDEXED_BLOCK = 128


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


def has_image_prefix(request: Request) -> bool:
    is_dropped = (
        request.options.model.vision == "off" and request.release in history.TEXT_ONLY_DROPS_IMAGE_PREFIX
    )
    return attends_both_ways(request) and not is_dropped


def diffuses(request: Request) -> bool:
    return request.model.has(Quirk.VLLM_DIFFUSES) and not request.model.config.get("ar_mode")


def _model_backend(request: Request, gpu: int, cache: str) -> str | None:
    """Gemma 4's two head sizes must share a backend, and only FlashAttention 4 lets vLLM choose freely."""
    model, release = request.model, request.release
    if diffuses(request):
        return kernels.TRITON
    if not model.has(Quirk.TWO_HEAD_SIZES) or len({attention.head_dim for attention in model.attentions}) < 2:
        return None
    if gpu in FLASH_4 and release in history.FLASH_4_TAKES_TWO_HEAD_SIZES:
        return None
    return (
        kernels.FLASHINFER if cache == "nvfp4" and release in history.TWO_HEAD_SIZES_NVFP4 else kernels.TRITON
    )


@record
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
    has_sinks = model.has(Quirk.VLLM_PREFERS_SPARSE_FLASHMLA) and model.config.get("learnable_sink", True)
    preferred = kernels.FLASHMLA_SPARSE if has_sinks else None
    return [
        Pick(
            Case(
                *(request.release, gpu, _attention_kind(attention), attention.head_dim, name, dtype),
                *(attention.sinks, block, attention.heads // tensor, image_prefix),
                *(diffuses(request), preferred),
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
    if capabilities(request) and request.model.has(Quirk.NARROW_VALUES, Quirk.INDEXED_BLOCKS):
        return None  # their own code binds a backend that the selector does not list
    names = {pick.backend for pick in each if pick.case.cache == each[0].case.cache}
    # On these GPUs later releases split image and text tokens over two backends.
    is_split = any(pick.case.image_prefix and pick.case.gpu in FLASH_4 for pick in each)
    return (
        names.pop()
        if len(names) == 1 and not (is_split and request.release in history.SPLITS_IMAGE_ATTENTION)
        else None
    )


def base_block(request: Request, backend: str | None) -> int:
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


def without(request: Request, *, backend: bool = False, block: bool = False) -> Request:
    """The same request, with the forced backend or the given block size taken out."""
    options = request.options
    if block:
        cache = replace(options.kv_cache, block_size="auto")
        options = replace(options, kv_cache=cache)
    if backend:
        options = replace(options, attention_backend="auto")
    return replace(request, options=options)
