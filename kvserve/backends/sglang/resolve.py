"""What SGLang will run with: the profile, the passed flags and the release, read once."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.records import Request, Resolved, Workers
from kvserve.backends.contract.table import as_float, as_suffixed, explicit
from kvserve.backends.sglang import history
from kvserve.backends.sglang.algorithms import METHODS
from kvserve.backends.sglang.answer import Sizes, sizes_for
from kvserve.backends.sglang.kernels import FP8, PLAIN, Kernels, Wish, choose_kernels, major
from kvserve.backends.sglang.scheduler import (
    REQUESTS_WITH_DRAFTS,
    Schedule,
    default_schedule,
    running_cap,
    with_kernels,
)
from kvserve.core.findings import Changes
from kvserve.core.records import record
from kvserve.core.units import GIB, ceil_div
from kvserve.model.quirks import Quirk
from kvserve.profile.schema import Options

ARGS_KEY = "backends.sglang.args"
DP_ATTENTION = "--enable-dp-attention"
as_count = as_suffixed({"k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30})

_DTYPES = {"half": "f16", "float16": "f16", "bfloat16": "bf16", "float": "f32", "float32": "f32"}
_REACHED_FROM_OUTSIDE = ("--dist-init-addr", "--disaggregation-mode", "--hicache-storage-backend")
_Number = TypeVar("_Number", int, float)


class Drafting(NamedTuple):
    method: str
    steps: int
    branches: int
    tokens: int
    """Verified in one step."""
    is_stated: bool = False
    """SGLang takes all three numbers or none."""

    @property
    def branches_flag(self) -> str:
        return "--speculative-ngram-max-bfs-breadth" if self.method == "ngram" else "--speculative-eagle-topk"


class Lora(NamedTuple):
    """What flags fix. SGLang takes the rest from the adapters."""

    slots: int
    rank: int | None
    modules: tuple[str, ...]
    has_paths: bool


class Ranks(NamedTuple):
    """How many GPUs of one stage share each part."""

    tensor: int = 1
    attention: int = 1
    context: int = 1
    experts: int = 1
    dense: int = 1
    output: int = 1
    tower: int = 1


class Media(NamedTuple):
    is_served: bool
    lowers_fraction: bool
    drops_tower: bool


@record
class Run(Resolved):
    dtype: str
    wish: Wish
    kernels: Kernels
    sampler: str
    asked_schedule: Schedule
    """Before the attention backend has turned any graphs off."""
    schedule: Schedule
    prefill_cap: int | None
    """The tokens of one batch, where chunked prefill is off."""
    running_cap: int | None
    most_requests: int | None
    """That cap, or SGLang's own where it is a fixed number."""
    drafting: Drafting | None
    lora: Lora | None
    media: Media
    ranks: Ranks
    replicas: int
    """Groups of GPUs that each keep the cache of their own requests."""
    local_workers: int
    static_fraction: float | None
    token_cap: int | None
    state_cap: int | None
    """These three are passed flags, in SGLang's units."""
    sliding_ratio: float
    state_ratio: float
    state_dtype: str | None
    state_interval: int
    slots_per_request: int
    quantization: str | None
    """The method that flags apply to a checkpoint that has none."""
    offloaded_weights: int
    offload_gb: int
    """Both for each worker."""
    offload_is_exact: bool
    offload_ratio: float | None
    """Where args turn the host tier on: the multiple of the cache that it takes, failing a size."""
    needs_tcp_store: bool
    said: Sizes | None
    """The installed engine's answer, where it is for this cache type."""

    def per_replica(self, requests: int) -> int:
        return ceil_div(requests, self.replicas)


def resolve(request: Request, k: str, v: str) -> Run:
    options, model, passed, split = request.options, request.model, request.passed, request.options.parallel
    wish = wish_of(request)
    kernels = choose_kernels(request, k, wish)
    replicas = count(passed, attention_flag(passed)) or 1
    cap = running_cap(request, replicas, speculates=wish.speculates)
    schedule = _schedule(passed, default_schedule(request, cap, replicas))
    is_serial = passed.is_on("--disable-overlap-schedule") or split.pipeline > 1
    is_lazy = wish.state_strategy == "extra_buffer_lazy"
    saved_states = (1 if is_serial or is_lazy else 2) if wish.saves_states else 0
    quantization = passed.value("--quantization", "--torchao-config")
    is_quantized = model.weight_type or model.quantization or quantization == "unquant"
    workers = max(1, split.tensor * split.pipeline // split.nodes)
    offload = ceil_div(options.kv_cache.given_offload, 10**9 * workers) if request.gpus else 0
    sliding_ratio = 0.1 if model.is_compressed else 0.8
    sliding_ratio = min(1.0, _number(passed, as_float, "--swa-full-tokens-ratio") or sliding_ratio)
    slots_per_request = 3 + saved_states if kernels.prefix_caching else 1
    if said := sizes_for(request, k):
        sliding_ratio = said.pools.sliding_ratio or sliding_ratio
        slots_per_request = said.pools.slots_per_request or slots_per_request
    offload_ratio = _number(passed, as_float, "--hicache-ratio") or 2
    return Run(
        request,
        k,
        v,
        dtype=model_type(request),
        wish=wish,
        kernels=kernels,
        sampler=passed.value("--sampling-backend") or "flashinfer",
        asked_schedule=schedule,
        schedule=with_kernels(request, schedule, kernels),
        prefill_cap=count(passed, "--max-prefill-tokens"),
        running_cap=cap,
        most_requests=cap or (REQUESTS_WITH_DRAFTS if wish.speculates else None),
        drafting=_drafting(request),
        lora=_lora(request),
        media=_media(request),
        ranks=_ranks(request, replicas) if request.gpus else Ranks(),
        replicas=replicas,
        local_workers=workers,
        static_fraction=_number(passed, as_float, "--mem-fraction-static"),
        token_cap=count(passed, "--max-total-tokens"),
        state_cap=count(passed, "--max-mamba-cache-size"),
        sliding_ratio=sliding_ratio,
        state_ratio=_number(passed, as_float, "--mamba-full-memory-ratio") or 0.9,
        state_dtype=passed.value("--mamba-ssm-dtype"),
        state_interval=count(passed, "--mamba-track-interval") or 256,
        slots_per_request=slots_per_request,
        quantization=None if is_quantized else quantization or None,
        offloaded_weights=(count(passed, "--cpu-offload-gb") or 0) * GIB,
        offload_gb=offload and (count(passed, "--hicache-size") or offload),
        offload_is_exact=bool(passed.last("--hicache-size")),
        offload_ratio=offload_ratio if passed.is_on("--enable-hierarchical-cache") else None,
        # Copies would each need a file store of their own.
        needs_tcp_store=split.data > 1 or bool(passed.last("--dp-size", *_REACHED_FROM_OUTSIDE)),
        said=said,
    )


def _drafting(request: Request) -> Drafting | None:
    """None also for an algorithm that no key stands for, which is then a flag of unknown size."""
    passed, asked = request.passed, request.options.speculation
    word = passed.value("--speculative-algorithm")
    if not asked.chosen or (word and word.upper() not in METHODS):
        return None
    tokens = count(passed, "--speculative-num-draft-tokens")
    if asked.chosen == "ngram":
        breadth = count(passed, "--speculative-ngram-max-bfs-breadth") or 10
        return Drafting("ngram", 1, breadth, tokens or (asked.tokens or 11) + 1, bool(asked.tokens))
    branches = count(passed, "--speculative-eagle-topk")
    if asked.tokens or branches or tokens:
        steps = asked.tokens or (max(1, tokens - 1) if tokens and (branches or 1) == 1 else 3)
        tokens = tokens if tokens and (branches or 1) > 1 else steps + 1
        return Drafting(asked.chosen, steps, branches or 1, tokens, is_stated=True)
    is_tree = asked.chosen != "draft" and request.model.has(Quirk.SGLANG_DRAFTS_A_TREE)
    return Drafting(asked.chosen, 5, 4, 8) if is_tree else Drafting(asked.chosen, 3, 1, 4)


def _lora(request: Request) -> Lora | None:
    passed = request.passed
    has_paths = bool(request.options.model.adapters or passed.value("--lora-paths"))
    if not has_paths and not passed.is_on("--enable-lora"):
        return None
    slots = count(passed, "--max-loras-per-batch", "--max-device-loras") or 8
    modules = passed.last("--lora-target-modules")
    return Lora(slots, count(passed, "--max-lora-rank"), modules.values if modules else (), has_paths)


def _media(request: Request) -> Media:
    model, vision, passed = request.model, request.options.model.vision, request.passed
    is_off = vision == "off" and request.release in history.TEXT_ONLY
    can_drop = model.multimodal and model.has(Quirk.SGLANG_DROPS_TOWER)
    is_replaced = is_off and can_drop and not passed.last("--disable-multimodal")
    drops_tower = is_replaced or passed.is_on("--language-model-only")
    is_left_out = is_off or drops_tower or (model.has(Quirk.SGLANG_ENCODER_IS_OPT_IN) and vision != "on")
    is_served = model.multimodal and not is_left_out
    return Media(is_served, is_served and not passed.is_on("--language-only"), drops_tower)


def _ranks(request: Request, replicas: int) -> Ranks:
    passed, split = request.passed, request.options.parallel
    attention = max(1, split.tensor // replicas)
    spans_all = split.expert or passed.value("--moe-a2a-backend") not in (None, "none")
    return Ranks(
        split.tensor,
        attention,
        split.context if request.release in history.CONTEXT_PARALLEL else 1,
        experts=split.tensor if spans_all else count(passed, "--ep-size") or 1,
        dense=count(passed, "--moe-dense-tp-size") or split.tensor,
        output=attention if passed.is_on("--enable-dp-lm-head") else split.tensor,
        tower=1 if passed.is_on("--mm-enable-dp-encoder") else attention,
    )


def _number(passed: Passed, read: Callable[[PassedFlag], _Number], *names: str) -> _Number | None:
    """None where the flag is absent, or its value is no number above 0."""
    try:
        return value if (flag := passed.last(*names)) and (value := read(flag)) > 0 else None
    except ValueError:
        return None


def count(passed: Passed, *names: str) -> int | None:
    return _number(passed, as_count, *names)


def dropping(request: Request, *names: str) -> Changes:
    flags = request.passed.called(*names)
    return {ARGS_KEY: request.passed.words_without(*flags)} if flags else {}


def passing(request: Request, name: str, value: str) -> Changes:
    return {ARGS_KEY: [*request.passed.words_without(*request.passed.called(name)), name, value]}


def attention_flag(passed: Passed) -> str:
    """The flag that counts the groups of data-parallel attention. 1.0 no longer lists the old switch."""
    is_legacy = passed.is_on(DP_ATTENTION) or any(flag.words[0] == DP_ATTENTION for flag in passed)
    return "--dp-size" if is_legacy and (count(passed, "--attn-dp-size") or 1) == 1 else "--attn-dp-size"


def workers_of(options: Options, passed: Passed) -> Workers:
    flags, grouping = ("--dp-size", "--base-gpu-id", "--gpu-id-step"), [attention_flag(passed)]
    copies = 1 if "--dp-size" in grouping else options.parallel.data
    first, step = (count(passed, name) for name in flags[1:])
    # An all-to-all backend can replace the expert-parallel size by the tensor-parallel one.
    grouping += ["--ep-size"] if passed.value("--moe-a2a-backend") in (None, "none") else []
    groups = {name: count(passed, name) or 1 for name in grouping}
    return Workers(copies, first=first or 0, step=step or 1, flags=flags, groups=groups)


def wish_of(request: Request) -> Wish:
    options, model, passed = request.options, request.model, request.passed
    strategy = passed.value("--mamba-radix-cache-strategy", "--mamba-scheduler-strategy") or "auto"
    is_paged = (explicit(options.kv_cache.block_size) or 1) > 1
    would_save = is_paged or not passed.is_on("--disable-overlap-schedule")
    saves_unasked = would_save and request.release in history.SAVES_STATES_BY_DEFAULT
    drafting = _drafting(request)
    falls_back_on: tuple[int, ...] = (10,) if drafting else ()
    if drafting and drafting.is_stated and drafting.method != "ngram":
        falls_back_on = (9, 10) if is_paged or drafting.branches > 1 else ()
    wish = Wish(
        passed.value("--attention-backend") or (options.attention_backend or "").lower() or None,
        passed.value("--prefill-attention-backend") or None,
        passed.value("--decode-attention-backend") or None,
        is_deterministic=passed.is_on("--enable-deterministic-inference"),
        state_strategy=strategy,
        saves_states=saves_unasked if strategy == "auto" else strategy != "no_buffer",
        speculates=bool(drafting or passed.last("--speculative-algorithm")),
        falls_back_on=falls_back_on,
    )
    if options.flash_attention != "off" or wish.names_backend:
        return wish
    is_special = model.is_mla or model.has_sinks or model.is_recurrent
    needs_fused = is_special or model.has(Quirk.TWO_HEAD_SIZES, Quirk.SGLANG_NEEDS_CHUNK_KERNEL)
    return wish if needs_fused else wish.only(PLAIN)


def _schedule(passed: Passed, default: Schedule) -> Schedule:
    def is_off(phase: str) -> bool:
        is_disabled = passed.value(f"--cuda-graph-backend-{phase}") == "disabled"
        return is_disabled or passed.is_on("--disable-cuda-graph", f"--disable-{phase}-cuda-graph")

    prefills = not (is_off("prefill") or passed.is_on("--disable-piecewise-cuda-graph"))
    batch = count(passed, "--cuda-graph-max-bs-decode", "--cuda-graph-max-bs") or default.batch
    return Schedule(default.chunk, batch, not is_off("decode"), default.prefill_graphs and prefills)


def model_type(request: Request) -> str:
    """What the model computes in, which may not be the checkpoint's type."""
    model = request.model
    if (major(request) or 8) < 8:
        return "f16"
    if model.has_sinks and model.weight_type == "mxfp4":
        return "bf16"
    narrowed = "bf16" if model.has(Quirk.SGLANG_NARROWS_TO_BF16) else "f16"
    named = _DTYPES.get(request.passed.value("--dtype") or "")
    return named or (narrowed if model.dtype == "f32" else model.dtype)


def automatic_type(request: Request) -> str:
    model = request.model
    if isinstance(request.answer, Sizes) and request.answer.automatic_type:
        return request.answer.automatic_type
    if model.is_sparse:
        return "fp8_e4m3" if model.is_compressed or (major(request) or 0) >= 10 else "bf16"
    is_read = model.quantization != "compressed-tensors" or request.release in history.READS_COMPRESSED_KV
    is_read &= not model.has(Quirk.SGLANG_IGNORES_CHECKPOINT_CACHE)
    return "fp8_e4m3" if model.checkpoint_kv == "fp8_e4m3" and is_read else model_type(request)


def plain_type(request: Request) -> str:
    """The flag has a word for bf16 only; f16 is had by `auto` alone."""
    automatic = automatic_type(request)
    is_named = request.passed.value("--kv-cache-dtype") in ("bf16", "bfloat16")
    return "bf16" if is_named or automatic in FP8 else automatic
