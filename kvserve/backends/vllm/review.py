"""Findings on the settings that vLLM ignores, overrules or refuses, once the cache type is settled."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Decision, Request
from kvserve.backends.vllm import choices, kernels, refusals, rules
from kvserve.backends.vllm.pages import keeps_every_state
from kvserve.backends.vllm.review_build import review_build
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.names import NOMINAL_BITS

_SCALED_TYPES = ("fp8_e4m3", "fp8_e5m2")


def review_settings(decision: Decision) -> Iterator[Finding]:
    request, kind = decision.request, decision.settings.k
    yield from review_build(decision)
    if not refusals.refusal(request, kind):
        yield from refusals.doubts(request, kind)
        yield from _review_type(decision)
        yield from _review_block(decision)
    yield from _review_scales(decision)
    yield from _review_skipped(decision)
    yield from _review_reuse(decision)
    yield from _review_batch(decision)
    if not request.gpus and not request.passed.last("--enforce-eager"):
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
    if backend != kernels.FLASHINFER:
        return backend not in ("CPU_ATTN", kernels.TRITON_MLA, kernels.FLASHMLA_SPARSE, kernels.SPARSE_SM120)
    native = (*kernels.BLACKWELL, *(kernels.HOPPER if request.release.at_least("0.25") else ()))
    return all(gpu in native for gpu in choices.capabilities(request))


def _review_type(decision: Decision) -> Iterator[Finding]:
    request, kind, backend = decision.request, decision.settings.k, decision.settings.attention_backend
    field = "kv_cache.precision"
    if declared := choices.checkpoint_type(request):
        effect = "which is used" if declared == kind else f"and {kind} overrules it"
        yield rules.AUTO_IS_QUANTIZED.found(
            f"The checkpoint declares a cache of {declared}, {effect}.", field=field
        )
    if choices.stored_type(kind, backend) != kind:
        yield rules.PACKED_FP8.found(f"{backend} stores FP8 as fp8_ds_mla.", field=field)
    elif kind in _SCALED_TYPES and not computes_in_fp8(request, backend):
        yield rules.STORAGE_ONLY.found(f"{backend} stores FP8 here, and computes in 16 bits.", field=field)


def _review_block(decision: Decision) -> Iterator[Finding]:
    request, settings = decision.request, decision.settings
    given, field = choices.given_block(request), "kv_cache.block_size"
    if not given:
        return
    fix, changes = "Let vLLM choose the block size.", {field: "auto"}
    if settings.block_size not in (None, given):
        message = f"vLLM uses blocks of {settings.block_size} tokens for this model, not {given}."
        yield rules.BLOCK_CHANGED.found(message, field=field, fix=fix, set=changes)
    preferred = choices.attention_backend(choices.without(request, block=True), settings.k)
    if preferred and settings.attention_backend not in (None, preferred):
        message = f"A block size of {given} rules out {preferred}, so {settings.attention_backend} is used."
        yield rules.BLOCK_DEMOTES.found(message, field=field, fix=fix, set=changes)


def calculates_scales(decision: Decision) -> bool:
    request = decision.request
    is_dropped = request.release.at_least("0.19" if request.model.is_recurrent else "0.28")
    return (
        decision.options.kv_cache.scales == "calculate"
        and decision.settings.k in _SCALED_TYPES
        and not is_dropped
    )


def _review_scales(decision: Decision) -> Iterator[Finding]:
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
        whom = "" if request.release.at_least("0.28") else " for a model with recurrent layers"
        yield _ignored(key, f"vLLM {request.release} does not calculate scales{whom}")
    if kind in _SCALED_TYPES and not model.checkpoint_kv:
        message = "The checkpoint has no cache scales, so vLLM uses 1.0."
        if not (model.family or "").startswith("qwen2"):
            yield rules.UNSCALED.found(message, field=key)
            return
        yield rules.UNSCALED.found(
            f"{message} Qwen2 models are reported to return garbage then.",
            field=key,
            fix="Use a checkpoint with scales, or measure the cost with `kvserve compare`.",
            severity=Severity.WARNING,
        )


def _review_skipped(decision: Decision) -> Iterator[Finding]:
    request, kind, key = decision.request, decision.settings.k, "kv_cache.skip_layers"
    model, listed = request.model, decision.options.kv_cache.skip_layers
    if not listed:
        return
    is_sliding = any(attention.window and not attention.chunked for attention in model.attentions)
    attending = {at for at, layer in enumerate(model.layers) if layer.attention}
    idle = [
        entry for entry in listed if not (is_sliding if entry == "sliding_window" else entry in attending)
    ]
    if not request.release.at_least("0.19"):
        yield _ignored(key, "vLLM skips layers only from 0.19")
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


def _review_reuse(decision: Decision) -> Iterator[Finding]:
    request, cache, settings = decision.request, decision.options.kv_cache, decision.settings
    model, key = request.model, "kv_cache.prefix_caching"
    if cache.prefix_caching and not settings.prefix_caching:
        yield _ignored(
            key, f"vLLM {request.release} cannot reuse the state of gated-delta layers", {key: False}
        )
    elif settings.prefix_caching and model.is_recurrent:
        cost = "the state of every block" if keeps_every_state(request) else "spare copies of its state"
        is_usual = request.release.at_least("0.26") and model.attentions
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
    elif request.release in rules.RECURRENT_OFFLOAD.releases and (model.is_recurrent or model.has_window):
        effect = (
            "cannot run recurrent layers" if model.is_recurrent else "keeps sliding layers at full length"
        )
        yield rules.RECURRENT_OFFLOAD.found(
            f"With offloading, vLLM {request.release} {effect}.",
            field=key,
            fix="Remove the key, or use vLLM 0.22 or later.",
            set={key: None},
            severity=Severity.ERROR if model.is_recurrent else None,
        )


def _review_batch(decision: Decision) -> Iterator[Finding]:
    request, options, context = decision.request, decision.options, decision.settings.context
    chunk, is_whole = choices.given_chunk(request), options.chunked_prefill == "off"
    requests = options.max_requests or options.concurrency
    aligns_state = (
        request.model.is_recurrent and decision.settings.prefix_caching and not keeps_every_state(request)
    )
    if chunk and chunk < requests:
        message = f"A chunk of {chunk} tokens is too small for {requests} requests."
    elif is_whole and chunk and chunk < context:
        message = f"With chunking off, a batch of {chunk:,} tokens cannot hold a context of {context:,}."
    elif is_whole and aligns_state and not request.release.at_least("0.33"):
        message = "Prefix caching for recurrent layers needs chunked prefill."
    else:
        return
    fix, key = "Let vLLM choose the chunk size.", "chunked_prefill"
    yield rules.BATCH_LIMITS.found(message, field=key, fix=fix, set={key: "auto"})
