"""SGLang's findings that are no refusal of a cache type."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.contract.table import explicit
from kvserve.backends.sglang import history, refusals, rules, variables
from kvserve.backends.sglang.flags import review_flags
from kvserve.backends.sglang.kernels import PLAIN, has_gated_delta, is_on_amd, major
from kvserve.backends.sglang.layout import has_sliding_pool
from kvserve.backends.sglang.memory import Sizing, amd_factor, size_up
from kvserve.backends.sglang.resolve import Run, dropping
from kvserve.backends.sglang.review_features import review_features
from kvserve.backends.sglang.rules import setting
from kvserve.backends.shared.cuda_tools import review_missing, tools_of
from kvserve.core.findings import Finding, Severity
from kvserve.core.units import format_size, round_up
from kvserve.model.quirks import Quirk

_BLOCK_SIZE, _OFFLOAD, _SCALES = "kv_cache.block_size", "kv_cache.offload", "kv_cache.scales"
_ENV, _BALANCE_CHECK = "backends.sglang.env", "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"


def review(decision: Decision[Run]) -> Iterator[Finding]:
    run, request, kind = decision.resolved, decision.request, decision.settings.k
    sizing = size_up(run, decision.settings.context)
    yield from refusals.doubts(request, kind)
    yield from _build(request)
    yield from _compiler(run)
    yield from _attention(run)
    yield from _rocm(decision)
    yield from _pages(run)
    yield from _scales(request, kind)
    yield from _offload(decision)
    yield from _fraction(decision, sizing)
    yield from _pool(decision, sizing)
    yield from _server(request)
    yield from review_features(run)
    yield from review_flags(run)
    yield from _variables(request)


def _build(request: Request) -> Iterator[Finding]:
    if not request.gpus and not variables.is_set(request, "SGLANG_USE_CPU_ENGINE"):
        message = "On a CPU, SGLang starts only in its CPU build, or with vLLM installed beside it."
        yield rules.CPU_BUILD.found(message, field="backend", fix="Use llama.cpp, which is made for CPUs.")


def _compiler(run: Run) -> Iterator[Finding]:
    """SGLang compiles its rotary kernel for any model. FlashInfer is also its sampler, by default."""
    tools = tools_of(run.request)
    has_own_nvcc = tools.has_packaged_nvcc and run.request.release in history.FINDS_PACKAGED_NVCC
    if missing := tuple(tool for tool in tools.missing if tool != "nvcc" or not has_own_nvcc):
        yield from review_missing(missing, "SGLang")
    elif "flashinfer" in (run.kernels.main, run.kernels.decode, run.sampler):
        fix = "Or install flashinfer-jit-cache beside SGLang."
        yield from review_missing(tools.missing_for_flashinfer, "FlashInfer", fix)


def _attention(run: Run) -> Iterator[Finding]:
    options, kernels = run.request.options, run.kernels
    if kernels.replaced_fa3:
        message = "fa3 cannot read fp8_e5m2, so SGLang takes the slower triton backend."
        yield setting(rules.BACKEND_REPLACED, message, "kv_cache.precision", "fp8_e4m3", "Use fp8_e4m3.")
    wanted, is_plain = options.flash_attention, kernels.main == PLAIN
    may_be_plain = not run.request.gpus and kernels.main is None
    if (wanted == "off" and not is_plain) or (wanted == "on" and (is_plain or may_be_plain)):
        named = run.wish.names_backend
        cause = f"the backend is {kernels.main}" if named else "this model needs a fused kernel"
        cause = "only a CPU with AMX has a fused kernel" if may_be_plain else cause
        message = f"flash_attention: {wanted} is not honoured: {cause}."
        yield setting(rules.FLASH_ATTENTION, message, "flash_attention", None, "Leave it at auto.")
    if options.kv_cache.prefix_caching and not kernels.prefix_caching:
        message = f"SGLang turns prefix caching off here, with the {kernels.main} backend."
        fix = "Use the triton backend, or accept it with prefix_caching: false."
        yield setting(rules.PREFIX_CACHE_OFF, message, "kv_cache.prefix_caching", False, fix)


def _rocm(decision: Decision[Run]) -> Iterator[Finding]:
    run, request, kind = decision.resolved, decision.request, decision.settings.k
    if not is_on_amd(request):
        return
    notes = ["Its overheads were never measured on an AMD GPU, so they are wide ranges."]
    if amd_factor(run, decision.settings.context) < 1:
        notes.append("With aiter and a context above 8,192, it takes 15% off its memory fraction.")
    if kind == "fp8_e4m3" and (request.gpus[0].arch or "").startswith("gfx94"):
        notes.append("FP8 is e4m3fnuz on this GPU, which ends at 240 and not at 448.")
    yield rules.ON_ROCM.found(" ".join(["SGLang runs on ROCm here.", *notes]))
    if kind != run.k:
        message = f"On AMD GPUs SGLang stores {kind} in place of {run.k}."
        yield setting(rules.TYPE_REPLACED, message, "kv_cache.precision", kind, f"Ask for {kind}.")


def _pages(run: Run) -> Iterator[Finding]:
    request, kernels, chunk = run.request, run.kernels, run.schedule.chunk
    asked, page = explicit(request.options.kv_cache.block_size), kernels.page or 1
    if asked and asked != page:
        message = f"With this model on {kernels.main}, SGLang uses blocks of {page} in place of {asked}."
        yield setting(rules.PAGE_OVERRIDDEN, message, _BLOCK_SIZE, page, f"Ask for {page}.")
    if asked and request.model.is_recurrent and kernels.prefix_caching:
        # This check precedes the backend's override, but follows the model's own.
        is_reset = major(request) == 10 and has_gated_delta(request.model) and not run.wish.main
        if (run.state_interval if run.wish.saves_states else 1) % (page if is_reset else asked):
            message = f"Prefix caching of recurrent layers cannot use blocks of {asked}."
            yield setting(rules.PAGE_REFUSED, message, _BLOCK_SIZE, None, "Leave the block size to SGLang.")
            return
    if not chunk or chunk % page == 0:
        return
    message = f"A prefill chunk of {chunk:,} tokens is not whole blocks of {page}."
    if asked == page and (request.options.chunked_prefill == "auto" or page > chunk):
        fix = "Use a power of two, or leave the block size to SGLang."
        yield setting(rules.PAGE_REFUSED, message, _BLOCK_SIZE, None, fix)
    else:
        whole = round_up(chunk, page) * run.replicas
        yield setting(rules.PAGE_REFUSED, message, "chunked_prefill", whole, f"Use {whole:,}.")


def _scales(request: Request, kind: str) -> Iterator[Finding]:
    model, scales = request.model, request.options.kv_cache.scales
    is_file = scales not in ("checkpoint", "calculate")
    if scales == "calculate" or (is_file and kind != "fp8_e4m3"):
        message = f"SGLang reads no scales for {kind}." if is_file else "SGLang cannot calculate scales."
        yield setting(rules.IGNORED, message, _SCALES, None, "Remove the key.")
    elif is_file and model.layers and model.family and not model.has(Quirk.SGLANG_LOADS_SCALE_FILE):
        message = f"SGLang cannot load a file of scales for {model.family}."
        fix = "Use a checkpoint that holds its scales."
        yield setting(rules.SCALES_REFUSED, message, _SCALES, None, fix)
    if kind == "fp8_e4m3" and not (is_file or model.checkpoint_kv or model.is_sparse):
        yield rules.SCALES_DEFAULT.found("No FP8 scales are declared, so they are 1.0.", field=_SCALES)


def _offload(decision: Decision[Run]) -> Iterator[Finding]:
    run, request, settings = decision.resolved, decision.request, decision.settings
    asked, size = request.options.kv_cache.given_offload, run.offload_gb * 10**9
    without = {_OFFLOAD: None, **dropping(request, "--enable-hierarchical-cache", "--hicache-size")}
    if not asked and not run.offload_ratio:
        return
    if not settings.prefix_caching:
        message = "SGLang cannot offload prefixes with prefix caching off."
        yield rules.OFFLOAD_REFUSED.found(message, field=_OFFLOAD, fix="Remove the offload.", set=without)
    elif settings.k == "nvfp4" and major(request) == 10 and request.release in history.NATIVE_NVFP4:
        message = "SGLang cannot offload an nvfp4 cache from this GPU."
        yield rules.OFFLOAD_REFUSED.found(message, field=_OFFLOAD, fix="Remove the offload.", set=without)
    elif not request.gpus:
        message = "On the CPU the cache is in host RAM already, so nothing is offloaded."
        yield rules.IGNORED.found(message, field=_OFFLOAD, fix="Remove the key.", set=without)
    elif size and size <= (pool := decision.memory.kv_bytes or 0):
        yield rules.OFFLOAD_SMALL.found(
            f"Each GPU offloads {format_size(size)}, which is less than its cache of {format_size(pool)}.",
            field=_OFFLOAD,
            fix="Offload more than the cache, set a smaller kv_cache.size, or remove the offload.",
            set=without,
            severity=Severity.ERROR if request.release in history.STOPS_ON_SMALL_OFFLOAD else None,
        )
    if size and size * run.local_workers != asked and not run.offload_is_exact:
        message = f"The offload is rounded up to {run.offload_gb} GB for each GPU."
        yield rules.CONVERTED.found(message, field=_OFFLOAD)


def _fraction(decision: Decision[Run], sizing: Sizing) -> Iterator[Finding]:
    request, memory, field = decision.request, decision.memory, "memory_fraction"
    share, is_passed = request.options.memory_fraction, decision.resolved.static_fraction
    if share and memory.budget_bytes is None:
        message = f"The size of the memory is unknown, so {share} goes to SGLang unconverted."
        yield rules.FRACTION_UNCONVERTED.found(message, field=field, fix="Ask about a GPU of known size.")
    elif share and not is_passed:
        message = f"{share} for the whole server is {sizing.fraction} for SGLang's weights and cache."
        yield rules.CONVERTED.found(message, field=field)
    elif not is_passed and sizing.fraction and (memory.fits is False or memory.is_tight):
        message = f"SGLang gives weights and cache {sizing.fraction:.3f} of the free memory."
        yield rules.AUTOMATIC_FRACTION.found(message, field=field, fix="Set memory_fraction to give more.")
    if sizing.lacks_headroom:
        lower = round(min(0.9, (share or 1) - 0.05), 4)
        message = f"At a static fraction of {sizing.fraction:.3f}, graphs and activations may find no room."
        fix = "Set a lower memory_fraction, or smaller prefill chunks."
        changes = {field: lower} if lower > 0 else None
        yield rules.NO_HEADROOM.found(message, field=field, fix=fix, set=changes)
    free = [gpu.free_bytes for gpu in request.gpus if gpu.free_bytes]
    is_checked = request.options.parallel.tensor > 1 and not variables.is_set(request, _BALANCE_CHECK)
    if is_checked and free and min(free) < 0.9 * max(free):
        message = f"The GPUs have {format_size(min(free))} to {format_size(max(free))} free."
        fix = "Use GPUs with equal free memory, or turn SGLang's check off."
        yield rules.UNBALANCED.found(message, field="gpus", fix=fix, set={f"{_ENV}.{_BALANCE_CHECK}": "0"})


def _pool(decision: Decision[Run], sizing: Sizing) -> Iterator[Finding]:
    request, cache, field = decision.request, decision.options.kv_cache, "kv_cache.size"
    if cache.size and sizing.cap:
        tokens = sizing.cap.tokens * decision.resolved.ranks.context
        states = f" and {sizing.cap.slots:,} recurrent states" if sizing.cap.slots else ""
        yield rules.CONVERTED.found(f"The cache holds {tokens:,} tokens{states}.", field=field)
    elif cache.size:
        message = "The size cannot be turned into tokens without the model's layers."
        yield setting(rules.IGNORED, message, field, "needed", "Give model.shape.")
    elif not (request.gpus or sizing.cap or decision.options.memory_fraction):
        message = "With no size, SGLang's cache takes most of the free RAM."
        yield setting(rules.HOST_RAM_FILLED, message, field, "needed", "Set a size.")
    if request.model.has_window and not cache.full_window and not has_sliding_pool(decision.resolved):
        message = "SGLang stores this model's sliding layers at full length."
        yield rules.FULL_WINDOW.found(message, field="kv_cache.full_window")


def _server(request: Request) -> Iterator[Finding]:
    options, name = request.options, request.served_name
    if ":" in name:
        plain, field = name.replace(":", "-"), "model.served_name"
        message = f"SGLang refuses the served name {name}."
        yield setting(rules.NAME_REFUSED, message, field, plain, f"Name it {plain}.")
    is_nested = request.model.multimodal and "vision_config" not in request.model.config
    if options.model.rope_scaling and is_nested and request.release in history.OVERRIDE_DROPS_TEXT_CONFIG:
        message = f"SGLang {request.release} cannot override the RoPE of a multimodal model."
        fix = "Upgrade SGLang, or put the scaling in the model's config.json."
        yield setting(rules.ROPE_REFUSED, message, "model.rope_scaling", None, fix)
    if options.server.api_key_env and request.release in history.LOGS_THE_KEY:
        message = f"SGLang {request.release} prints the API key in its log."
        fix = f"Upgrade to {str(history.LOGS_THE_KEY.before).removesuffix('.0')}."
        yield rules.KEY_IN_LOG.found(message, field="server.api_key_env", fix=fix)


def _variables(request: Request) -> Iterator[Finding]:
    if names := variables.cleared(request):
        yield rules.VARIABLE_CLEARED.found(f"SGLang is started without {', '.join(names)}.")
    for name in request.options.env:
        field = f"{_ENV}.{name}"
        if name in variables.removed(request):
            message = f"SGLang {request.release} stops when {name} is set."
            yield setting(rules.VARIABLE_REMOVED, message, field, None, "Remove it.")
        elif name in variables.OVERRIDING:
            message = f"{name} changes what the check assumes."
            yield setting(rules.NOT_MODELLED, message, field, None, "Remove it.")
