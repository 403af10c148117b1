"""What vLLM makes of a request before it loads anything, as one record."""

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Request, Resolved
from kvserve.backends.vllm import history, kernels
from kvserve.backends.vllm.adapters import Lora, lora_of
from kvserve.backends.vllm.answer import answer_of
from kvserve.backends.vllm.cache_types import capabilities, model_dtype, skipped_layers
from kvserve.backends.vllm.kernels import BLACKWELL, HOPPER
from kvserve.backends.vllm.media import Media, media_of
from kvserve.backends.vllm.placement import Loaded, Offload, offload_of, stages_of
from kvserve.backends.vllm.prefixes import caches_prefixes, has_connector, offload_bytes
from kvserve.backends.vllm.scheduler import Batch, batch_limits, default_batch
from kvserve.backends.vllm.selection import (
    BACKEND_VARIABLE,
    attention_backend,
    attention_config,
    base_block,
    forced_backend,
)
from kvserve.backends.vllm.speculation import Drafting, drafting_of
from kvserve.core.findings import Changes
from kvserve.core.records import record
from kvserve.model.quirks import Quirk

ARGS = "backends.vllm.args"
_STATE_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@record
class Run(Resolved):
    flags: Passed
    """For findings that name a passed flag, and fixes that drop one."""
    dtype: str
    backend: str | None
    skipped: frozenset[int]
    base_block: int
    is_recurrent: bool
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
    dtype, answer = model_dtype(request), answer_of(request)
    backend = answer.attention_backend if answer else attention_backend(request, k)
    drafting = drafting_of(request, passed)
    return Run(
        request,
        k,
        v,
        flags=passed,
        dtype=dtype,
        backend=backend,
        skipped=skipped_layers(request, k),
        base_block=base_block(request, backend),
        is_recurrent=answer.has_state if answer else request.model.is_recurrent,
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


def _keeps_windows(request: Request) -> bool:
    """Whether local layers keep only their window. That needs the hybrid cache manager."""
    is_off = request.options.kv_cache.full_window or (
        has_connector(request) and request.release in history.OFFLOAD_DROPS_WINDOWS
    )
    return request.model.is_recurrent or not is_off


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
