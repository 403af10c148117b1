"""Findings on a resolved plan: what vLLM ignores or refuses, and its build."""

from collections.abc import Iterator

from kvserve.backends.contract.backend import device_environment
from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.shared.cuda_tools import review_missing, tools_of
from kvserve.backends.vllm import cache_types, history, kernels, refusals, rocm, rules, selection
from kvserve.backends.vllm.build import SAMPLER_SWITCH, build_of
from kvserve.backends.vllm.resolve import Run
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.names import NOMINAL_BITS
from kvserve.model.quirks import Quirk

_BUILT_KERNELS = "Or install flashinfer-jit-cache beside vLLM"
_SCALED_TYPES = ("fp8_e4m3", "fp8_e5m2")


def review_settings(decision: Decision[Run]) -> Iterator[Finding]:
    request, kind = decision.request, decision.settings.k
    yield from _review_build(decision)
    if not refusals.refusal(request, kind):
        yield from refusals.doubts(request, kind)
        yield from _review_type(decision)
        yield from rocm.review(request, kind)
        yield from _review_block(decision)
    yield from _review_scales(decision)
    yield from _review_skipped(decision)
    yield from _review_reuse(decision)
    yield from _review_batch(decision)
    if not request.gpus and not decision.resolved.flags.last("--enforce-eager"):
        yield rules.NOT_COMPILED.found(
            "The model is not compiled, so it starts minutes sooner and may generate more slowly.",
            fix="To compile it, add --no-enforce-eager to args.",
        )
    if decision.options.flash_attention == "off":
        yield _ignored("flash_attention", "vLLM has no switch for it, and every attention backend is fused")
    if decision.options.model.rope_scaling and not request.model.config:
        yield rules.ROPE_BASE.found(
            "The RoPE override lacks the model's rope_theta, since its config.json was not read.",
            field="model.rope_scaling",
            fix="Run this where the model or the hub can be reached.",
        )


def _ignored(key: str, reason: str, changes: Changes | None = None) -> Finding:
    fix = "Correct the key." if changes else "Remove the key."
    return rules.IGNORED.found(
        f"{key} has no effect: {reason}.", field=key, fix=fix, set=changes or {key: None}
    )


def computes_in_fp8(request: Request, backend: str | None) -> bool:
    """Whether attention multiplies in FP8, rather than widening the cache as it reads it."""
    if rocm.is_used(request):
        return backend != kernels.TRITON_MLA and not rocm.lacks_fp8(request)
    if backend != kernels.FLASHINFER:
        return backend not in ("CPU_ATTN", kernels.TRITON_MLA, kernels.FLASHMLA_SPARSE, kernels.SPARSE_SM120)
    native = (
        *kernels.BLACKWELL,
        *(kernels.HOPPER if request.release in history.FLASHINFER_FP8_ON_HOPPER else ()),
    )
    return all(gpu in native for gpu in cache_types.capabilities(request))


def _review_type(decision: Decision[Run]) -> Iterator[Finding]:
    request, kind, backend = decision.request, decision.settings.k, decision.settings.attention_backend
    field = "kv_cache.precision"
    if declared := cache_types.checkpoint_type(request):
        effect = "which is used" if declared == kind else f"and {kind} overrules it"
        yield rules.AUTO_IS_QUANTIZED.found(
            f"The checkpoint declares a cache of {declared}, {effect}.", field=field
        )
    if selection.stored_type(kind, backend) != kind:
        yield rules.PACKED_FP8.found(f"{backend} stores FP8 as fp8_ds_mla.", field=field)
    elif kind in _SCALED_TYPES and not computes_in_fp8(request, backend):
        yield rules.STORAGE_ONLY.found(f"{backend} stores FP8 here, and computes in 16 bits.", field=field)


def _review_block(decision: Decision[Run]) -> Iterator[Finding]:
    request, settings = decision.request, decision.settings
    given, field = selection.given_block(request), "kv_cache.block_size"
    if not given:
        return
    fix, changes = "Let vLLM choose the block size.", {field: "auto"}
    if settings.block_size not in (None, given):
        message = f"vLLM uses blocks of {settings.block_size} tokens for this model, not {given}."
        yield rules.BLOCK_CHANGED.found(message, field=field, fix=fix, set=changes)
    preferred = selection.attention_backend(selection.without(request, block=True), settings.k)
    if preferred and settings.attention_backend not in (None, preferred):
        message = f"A block size of {given} rules out {preferred}, so {settings.attention_backend} is used."
        yield rules.BLOCK_DEMOTES.found(message, field=field, fix=fix, set=changes)


def calculates_scales(decision: Decision[Run]) -> bool:
    request = decision.request
    releases = (
        history.CALCULATES_RECURRENT_SCALES if request.model.is_recurrent else history.CALCULATES_SCALES
    )
    return (
        decision.options.kv_cache.scales == "calculate"
        and decision.settings.k in _SCALED_TYPES
        and request.release in releases
    )


def _review_scales(decision: Decision[Run]) -> Iterator[Finding]:
    request, kind, key = decision.request, decision.settings.k, "kv_cache.scales"
    model, scales = request.model, decision.options.kv_cache.scales
    if calculates_scales(decision):
        if model.is_recurrent:
            message = f"vLLM {request.release} calculates wrong scales for a model with recurrent layers."
            yield rules.CALCULATED_SCALES.found(message, field=key, fix="Remove the key.", set={key: None})
        return
    if scales not in ("checkpoint", "calculate"):
        yield _ignored(key, "vLLM reads scales only from the checkpoint")
    elif scales == "calculate" and kind not in _SCALED_TYPES:
        yield _ignored(key, f"a cache of {kind} takes no such scales")
    elif scales == "calculate":
        whom = (
            "" if request.release not in history.CALCULATES_SCALES else " for a model with recurrent layers"
        )
        yield _ignored(key, f"vLLM {request.release} does not calculate scales{whom}")
    if kind in _SCALED_TYPES and not model.checkpoint_kv:
        message = "The checkpoint has no cache scales, so vLLM uses 1.0."
        if not model.has(Quirk.NEEDS_FP8_SCALES):
            yield rules.UNSCALED.found(message, field=key)
            return
        yield rules.UNSCALED.found(
            f"{message} Qwen2 models are reported to return garbage then.",
            field=key,
            fix="Use a checkpoint with scales, or measure the cost with `kvserve compare`.",
            severity=Severity.WARNING,
        )


def _review_skipped(decision: Decision[Run]) -> Iterator[Finding]:
    request, kind, key = decision.request, decision.settings.k, "kv_cache.skip_layers"
    model, listed = request.model, decision.options.kv_cache.skip_layers
    if not listed:
        return
    is_sliding = any(attention.window and not attention.chunked for attention in model.attentions)
    attending = {at for at, layer in enumerate(model.layers) if layer.attention}
    idle = [
        entry for entry in listed if not (is_sliding if entry == "sliding_window" else entry in attending)
    ]
    if request.release not in history.SKIP_LAYERS:
        yield _ignored(key, f"vLLM skips layers only from {history.SKIP_LAYERS.since}")
    elif NOMINAL_BITS[kind] >= 16:
        yield _ignored(key, "no layer is quantized")
    elif model.is_mla:
        yield _ignored(key, "MLA layers cannot be skipped")
    elif idle and model.layers:
        kept = [entry for entry in listed if entry not in idle]
        yield _ignored(
            key,
            f"the model has no attention layer {', '.join(map(str, idle))}",
            {key: kept} if kept else None,
        )


def _review_reuse(decision: Decision[Run]) -> Iterator[Finding]:
    request, cache, settings = decision.request, decision.options.kv_cache, decision.settings
    model, key = request.model, "kv_cache.prefix_caching"
    if cache.prefix_caching and not settings.prefix_caching:
        yield _ignored(
            key, f"vLLM {request.release} cannot reuse the state of gated-delta layers", {key: False}
        )
    elif settings.prefix_caching and model.is_recurrent:
        cost = (
            "the state of every block" if decision.resolved.keeps_every_state else "spare copies of its state"
        )
        is_usual = request.release in history.HYBRID_PREFIXES_BY_DEFAULT and model.attentions
        yield rules.HYBRID_PREFIX.found(
            f"Prefixes are reused in blocks of {settings.block_size} tokens, and a request keeps {cost}.",
            field=key,
            fix=None
            if is_usual
            else "A bare vLLM reuses none for this model. To do the same, turn the key off.",
        )
    if cache.full_window and model.is_recurrent:
        yield _ignored("kv_cache.full_window", "recurrent layers need the hybrid cache manager")
    if not cache.given_offload:
        return
    key = "kv_cache.offload"
    if not request.gpus:
        yield _ignored(key, "the cache is in host RAM already")
    elif not settings.prefix_caching:
        yield _ignored(key, "it would reuse prefixes, and prefix caching is off")
    elif request.release in history.OFFLOAD_DROPS_WINDOWS and (model.is_recurrent or model.has_window):
        effect = (
            "cannot run recurrent layers" if model.is_recurrent else "keeps sliding layers at full length"
        )
        yield rules.RECURRENT_OFFLOAD.found(
            f"With offloading, vLLM {request.release} {effect}.",
            field=key,
            fix=f"Remove the key, or use vLLM {history.OFFLOAD_DROPS_WINDOWS.before} or later.",
            set={key: None},
            severity=Severity.ERROR if model.is_recurrent else None,
        )


def _review_batch(decision: Decision[Run]) -> Iterator[Finding]:
    request, options, context = decision.request, decision.options, decision.settings.context
    chunk, is_whole = decision.resolved.chunk, options.chunked_prefill == "off"
    requests = options.max_requests or options.concurrency
    aligns_state = (
        request.model.is_recurrent
        and decision.settings.prefix_caching
        and not decision.resolved.keeps_every_state
    )
    least, default = decision.resolved.least_chunk, decision.resolved.default_batch.tokens
    is_media = least == decision.resolved.media.whole_item
    what = "one media item" if is_media else "a block of recurrent state"
    is_raised_anyway = is_media and request.release in history.RAISES_BATCH_FOR_MEDIA
    if not chunk and least > max(default, context * is_whole) and not is_raised_anyway:
        yield rules.BATCH_LIMITS.found(
            f"The chunk is raised to {least:,} tokens, to hold {what}. With its own {default:,}, vLLM stops.",
            field="chunked_prefill",
            severity=Severity.INFO,
        )
    if chunk and chunk < requests:
        message = f"A chunk of {chunk} tokens is too small for {requests} requests."
    elif is_whole and chunk and chunk < context:
        message = f"With chunking off, a batch of {chunk:,} tokens cannot hold a context of {context:,}."
    elif chunk and chunk < least:
        message = f"A chunk of {chunk:,} tokens cannot hold {what}, which has {least:,}."
    elif is_whole and aligns_state and request.release not in history.UNCHUNKED_STATE_PREFIXES:
        message = "Prefix caching for recurrent layers needs chunked prefill."
    else:
        return
    fix, key = "Let vLLM choose the chunk size.", "chunked_prefill"
    yield rules.BATCH_LIMITS.found(message, field=key, fix=fix, set={key: "auto"})


def _review_build(decision: Decision[Run]) -> Iterator[Finding]:
    request = decision.request
    yield from _review_generation(request)
    yield from _review_accelerator(request)
    yield from _review_compiler(decision)
    has_uuid = "-" in device_environment(request).get("CUDA_VISIBLE_DEVICES", "")
    if has_uuid and request.machine.cards and request.release in history.REFUSES_UUID:
        yield rules.UUID_REFUSED.found(
            f"{request.gpus[0].name} can be named only by its UUID, on which vLLM {request.release} stops.",
            fix=f"Use vLLM {history.REFUSES_UUID.before} or later, "
            "or a container that is given only this GPU.",
        )


def _review_generation(request: Request) -> Iterator[Finding]:
    cuda = request.engine.cuda
    is_own_build = cuda < (12, 8) if cuda else request.engine.is_own_build
    lacks_volta = (cuda and cuda[0] >= 13) or (
        request.release in history.WHEELS_DROP_VOLTA and not is_own_build
    )
    oldest = 75 if lacks_volta else 70
    if too_old := [gpu for gpu in cache_types.capabilities(request) if gpu < oldest]:
        yield rules.GPU_TOO_OLD.found(
            f"This vLLM needs compute capability {oldest / 10}, and the GPU has {too_old[0] / 10}.",
            fix="Use llama.cpp, or vLLM 0.19 for CUDA 12." if too_old[0] >= 70 else "Use llama.cpp.",
        )


def _review_compiler(decision: Decision[Run]) -> Iterator[Finding]:
    request, backend = decision.request, decision.settings.attention_backend or ""
    tools = tools_of(request)
    if backend.startswith(kernels.FLASHINFER):
        yield from review_missing(tools.missing_for_flashinfer, backend, f"{_BUILT_KERNELS}.")
        return
    # Newer releases fall back on another sampler, unless the cubins make FlashInfer look complete.
    falls_back = request.release in history.SAMPLER_FALLS_BACK and not tools.has_flashinfer_cubins
    by_default = request.release in history.FLASHINFER_SAMPLER and not falls_back
    asked = build_of(request.engine).flashinfer_sampler
    if asked or (asked is None and by_default):
        yield from review_missing(
            tools.missing_for_flashinfer,
            "FlashInfer's sampler",
            f"{_BUILT_KERNELS}, or turn that sampler off.",
            {f"backends.vllm.env.{SAMPLER_SWITCH}": "0"},
        )


def _review_accelerator(request: Request) -> Iterator[Finding]:
    built_for, on_cpu = request.engine.accelerator, {"gpus": "none"}
    if request.gpus:
        return
    if built_for not in (None, "cpu"):
        has_gpu = bool(request.machine.gpus)
        yield rules.WRONG_BUILD.found(
            f"This vLLM is built for {built_for.upper()}, and cannot run on the CPU.",
            field="gpus",
            fix="Use the GPU." if has_gpu else "Use llama.cpp, or install vLLM's CPU build.",
            set={"gpus": None} if has_gpu else None,
        )
    elif built_for is None and request.options.gpus == ():
        fix = "Install the CPU build, or use llama.cpp."
        yield rules.CPU_BUILD_ASSUMED.found(
            "vLLM runs on the CPU only in its CPU build.", field="gpus", fix=fix
        )
    elif built_for is None:
        yield rules.WRONG_BUILD.found(
            "There is no GPU, and vLLM's usual build needs one.",
            field="gpus",
            fix="Ask about another machine with --gpu, use llama.cpp, or say that this is the CPU build.",
            set=on_cpu,
        )
