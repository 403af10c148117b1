"""The cache types that the model, the build or another setting rules out."""

from collections.abc import Iterator

from kvserve.backends.llamacpp import history, kernels, rules
from kvserve.backends.llamacpp.layout import BLOCK, is_quantized
from kvserve.backends.llamacpp.resolve import Runtime
from kvserve.core.findings import Finding, Rule
from kvserve.model.quirks import Quirk


def refusals(runtime: Runtime) -> Iterator[Finding]:
    model, k, v, is_fused = runtime.model, runtime.k, runtime.v, kernels.flash_attention(runtime)
    if model.is_mla and k != v and runtime.release in history.MLA_NEEDS_ONE_TYPE:
        yield one_type(rules.MLA_MIXED, f"An MLA model cannot have K {k} with V {v}.", k)
    if (model.is_mla or model.has_indexer) and "fp8_e4m3" in (k, v):
        yield rules.MLA_FP8.found("llama.cpp has no FP8 cache for MLA models or sparse attention.")
    if kernels.cannot_store(runtime):
        yield rules.TYPE_UNWRITABLE.found(f"A {runtime.accelerator.label} build cannot store an FP8 cache.")
    odd = kernels.odd_head(runtime)
    # Where the engine starts all the same, only a profile that names the type gets it, with a warning.
    is_named = odd and odd[0] in runtime.request.options.wanted_types
    is_checked = is_fused and runtime.release in history.CHECKS_HEAD_SIZE
    if odd and (not is_named or is_checked or _has_odd_row(runtime, k, v)):
        yield rules.HEAD_NOT_IN_BLOCKS.found(
            f"{odd[0]} stores blocks of {BLOCK} values, which do not divide the head size of {odd[1]}."
        )
    if is_quantized(v) and model.has(Quirk.LLAMACPP_NO_FLASH_ATTENTION):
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
    if not (is_quantized(k) or is_quantized(v)):
        return
    if runtime.split_mode == "tensor" and runtime.release in history.TENSOR_SPLIT_IS_UNQUANTIZED:
        yield rules.TENSOR_SPLIT.found("This build cannot split a quantized cache by tensor.")
    gap = kernels.kernel_gap(runtime)
    if is_fused and gap and gap.is_certain:
        # q4_0 is as small, so the other half of the cache can stay as it is.
        swaps = {f"kv_cache.{side}": "q4_0" for side, kind in (("k", k), ("v", v)) if kind == "iq4_nl"}
        fix = "Use q4_0, which is as small." if swaps else None
        yield rules.ATTENTION_ON_CPU.found(
            on_cpu(runtime, gap), field="kv_cache.precision", fix=fix, set=swaps or None
        )


def one_type(rule: Rule, message: str, k: str) -> Finding:
    return rule.found(
        message, field="kv_cache.v", fix="Use one type for both.", set={"kv_cache.precision": k}
    )


def on_cpu(runtime: Runtime, gap: kernels.Gap) -> str:
    lack = f"This {runtime.accelerator.label} build has no kernel for {gap.subject}"
    return f"{lack}, so attention would silently run on the CPU."


def _has_odd_row(runtime: Runtime, k: str, v: str) -> bool:
    return any(
        is_quantized(kind) and each.kv_heads * size % BLOCK
        for each in runtime.model.attentions
        for kind, size in ((k, each.head_dim), (v, each.v_head_dim))
    )
