"""Whether flash attention is used, and which cache types that and the model rule out."""

from collections.abc import Iterator

from kvserve.backends.llamacpp import kernels, rules
from kvserve.backends.llamacpp.cache import BLOCK, is_quantized
from kvserve.backends.llamacpp.runtime import Runtime
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.core.settings import Settings

_NEVER_FUSED = ("grok", "grok-1", "grok1")
_SIXTEEN_BITS: Changes = {"kv_cache.precision": "16bit"}


def flash_attention(runtime: Runtime, k: str, v: str) -> bool | None:
    """`auto` is decided here where it can be, since the engine's own changes with the release."""
    wanted, model = runtime.request.options.flash_attention, runtime.request.model
    if wanted == "off" or model.family in _NEVER_FUSED:
        return False
    if wanted == "on" or is_quantized(v) or runtime.split_mode == "tensor":
        return True
    gap = kernels.kernel_gap(runtime, k, v)
    if (gap and gap.is_certain) or _odd_head(runtime, k, v):
        return False
    is_sure = not runtime.gpus or (runtime.accelerator == "cuda" and bool(model.layers) and not gap)
    return True if is_sure else None if runtime.chooses_attention else False


def keeps_pair(runtime: Runtime, k: str, v: str) -> bool:
    if k == v or runtime.accelerator != "cuda" or runtime.request.model.is_mla:
        return True
    return kernels.cuda_pairs(runtime) != "equal" or not flash_attention(runtime, k, v)


def refusal(runtime: Runtime, k: str, v: str) -> Finding | None:
    return next(_refusals(runtime, k, v), None)


def remark(runtime: Runtime, kind: str) -> str:
    gap = kernels.kernel_gap(runtime, kind, kind)
    if not runtime.gpus:
        return "on the CPU"
    if flash_attention(runtime, kind, kind) is False:
        return "without flash attention"
    if gap:
        return "GPU kernel not confirmed"
    return "converted to f16 at each step" if kernels.is_converted(runtime, kind, kind) else "flash attention"


def _refusals(runtime: Runtime, k: str, v: str) -> Iterator[Finding]:
    model, is_fused = runtime.request.model, flash_attention(runtime, k, v)
    if model.is_mla and k != v and runtime.release in rules.MLA_MIXED.releases:
        yield _one_type(rules.MLA_MIXED, f"An MLA model cannot have K {k} with V {v}.", k)
    if model.is_mla and "fp8_e4m3" in (k, v):
        yield rules.MLA_FP8.found("llama.cpp has no FP8 cache for MLA models.")
    odd = _odd_head(runtime, k, v)
    # Where the engine starts all the same, only a profile that names the type gets it, with a warning.
    is_named = odd and odd[0] in runtime.request.options.wanted_types
    if odd and (not is_named or (is_fused and runtime.since("b9222")) or _has_odd_row(runtime, k, v)):
        yield rules.HEAD_NOT_IN_BLOCKS.found(
            f"{odd[0]} stores blocks of {BLOCK} values, which do not divide the head size of {odd[1]}."
        )
    if is_quantized(v) and model.family in _NEVER_FUSED:
        yield rules.VALUES_NEED_FLASH.found(
            f"A V cache of {v} needs flash attention, which llama.cpp turns off for Grok.",
            field="kv_cache.v",
            fix="Keep V at 16 bits.",
            set={"kv_cache.v": "f16"},
        )
    elif is_quantized(v) and not is_fused:
        yield rules.VALUES_NEED_FLASH.found(
            f"A V cache of {v} needs flash attention, which is off.",
            field="flash_attention",
            fix="Turn flash attention on, or keep V at 16 bits.",
            set={"flash_attention": "on"},
        )
    if is_quantized(k) or is_quantized(v):
        yield from _quantized_on_gpu(runtime, k, v, bool(is_fused))


def _quantized_on_gpu(runtime: Runtime, k: str, v: str, is_fused: bool) -> Iterator[Finding]:
    if runtime.split_mode == "tensor" and runtime.release.is_build and not runtime.since("b9223"):
        yield rules.TENSOR_SPLIT.found("This build cannot split a quantized cache by tensor.")
    gap = kernels.kernel_gap(runtime, k, v)
    if is_fused and gap and gap.is_certain:
        # q4_0 is as small, so the other half of the cache can stay as it is.
        swaps = {f"kv_cache.{side}": "q4_0" for side, kind in (("k", k), ("v", v)) if kind == "iq4_nl"}
        yield rules.ATTENTION_ON_CPU.found(
            _on_cpu(gap),
            field="kv_cache.precision",
            fix="Use q4_0, which is as small." if swaps else None,
            set=swaps or None,
        )


def _one_type(rule: Rule, message: str, k: str) -> Finding:
    return rule.found(
        message, field="kv_cache.v", fix="Use one type for both.", set={"kv_cache.precision": k}
    )


def _on_cpu(gap: kernels.Gap) -> str:
    return f"This CUDA build has no kernel for {gap.subject}, so attention would silently run on the CPU."


def _odd_head(runtime: Runtime, k: str, v: str) -> tuple[str, int] | None:
    """A quantized type, and a head size that its blocks do not divide."""
    heads = (
        (kind, size)
        for each in runtime.request.model.attentions
        for kind, size in ((k, each.head_dim), (v, each.latent_rank or each.v_head_dim))
    )
    return next(((kind, size) for kind, size in heads if is_quantized(kind) and size % BLOCK), None)


def _has_odd_row(runtime: Runtime, k: str, v: str) -> bool:
    return any(
        is_quantized(kind) and each.kv_heads * size % BLOCK
        for each in runtime.request.model.attentions
        for kind, size in ((k, each.head_dim), (v, each.v_head_dim))
    )


def review(runtime: Runtime, settings: Settings) -> Iterator[Finding]:
    """What a pair that is not refused costs."""
    k, v, model = settings.k, settings.v, runtime.request.model
    if refusal(runtime, k, v):
        return
    if odd := _odd_head(runtime, k, v):
        yield rules.HEAD_MISREAD.found(
            f"Blocks of {odd[0]} do not divide the head size of {odd[1]}; expect noise for answers.",
            field="kv_cache.precision",
            fix="Use a 16-bit cache.",
            set=_SIXTEEN_BITS,
        )
    if model.is_mla and k != v and runtime.release in rules.MLA_VALUE_TYPE_IDLE.releases:
        yield _one_type(
            rules.MLA_VALUE_TYPE_IDLE, f"An MLA model keeps only K, so its whole cache is {k}.", k
        )
    if "fp8_e4m3" in (k, v):
        yield rules.FP8_SCALES.found(
            "The FP8 cache is scaled by 1.0, unless the GGUF carries scales.",
            field="kv_cache.precision",
            fix="Measure the cost with `kvserve compare`.",
        )
    yield from _review_kernel(runtime, settings)


def _review_kernel(runtime: Runtime, settings: Settings) -> Iterator[Finding]:
    wanted, gap = runtime.request.options.flash_attention, kernels.kernel_gap(runtime, settings.k, settings.v)
    if settings.flash_attention is False:
        if wanted != "off":
            message = f"Flash attention is off: {_why_unfused(runtime, settings, gap)}."
            yield rules.FLASH_ATTENTION_OFF.found(message, field="flash_attention")
    elif gap and gap.is_certain:
        yield rules.ATTENTION_ON_CPU.found(
            _on_cpu(gap),
            field="flash_attention",
            fix="Leave flash attention to kvserve.",
            set={"flash_attention": "auto"},
            severity=Severity.WARNING,
        )
    elif gap:
        yield rules.KERNEL_UNKNOWN.found(
            f"This {runtime.accelerator} build may be slow with {gap.subject}, or leave it to the CPU.",
            field="kv_cache.precision",
            fix="Measure it with `kvserve compare`, or use f16 for both.",
        )
    elif kernels.is_converted(runtime, settings.k, settings.v):
        message = f"K {settings.k} and V {settings.v} stay on the GPU, but decode a little more slowly."
        yield rules.CONVERTED_EACH_STEP.found(message, field="kv_cache.precision")


def _why_unfused(runtime: Runtime, settings: Settings, gap: kernels.Gap | None) -> str:
    if runtime.request.model.family in _NEVER_FUSED:
        return "llama.cpp turns it off for Grok"
    if _odd_head(runtime, settings.k, settings.v):
        return f"it would refuse {settings.k} keys with this head size"
    if gap and gap.is_certain:
        return f"this CUDA build has no kernel for {gap.subject}"
    return "this engine has no automatic mode, and the GPU's kernel is not confirmed"
