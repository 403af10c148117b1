"""SGLang's LoRA slots. Each is as large as the highest rank on every module that some adapter changes."""

from kvserve.backends.sglang.layout import stages
from kvserve.backends.sglang.resolve import Run
from kvserve.backends.shared.makeup import adapter_widths, stated_ranks
from kvserve.core.memory import Span

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_IN_LAYERS = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
_AT_THE_ENDS = {"embed_tokens", "lm_head"}


def _modules(run: Run) -> set[str] | None:
    """A pattern in place of a list, such as `all-linear`, is taken for all of them."""
    named = list(run.lora.modules) if run.lora else []
    for known in () if named else run.request.adapters.values():
        if not (listed := known.model.config.get("target_modules")):
            return None
        named += map(str, listed) if isinstance(listed, list) else ["all"]
    if "all" in named:
        return _IN_LAYERS | _AT_THE_ENDS
    return {_FUSED.get(last, last) for last in (name.rpartition(".")[2] for name in named)} or None


def adapter_bytes(run: Run) -> Span | None:
    model, stated = run.request.model, stated_ranks(run.request)
    if not run.lora:
        return Span.exactly(0)
    rank = run.lora.rank or (max(filter(None, stated), default=None) if all(stated) else None)
    modules, hidden = _modules(run), model.hidden_size
    if not rank or not modules or not hidden or not model.layers:
        return None
    split = run.ranks.attention, run.ranks.tensor, run.ranks.experts
    values = max(
        sum(size for layer in stage for name, size in adapter_widths(model, layer, *split) if name in modules)
        for stage in stages(run.request)
    )
    vocabulary = model.vocab_size or 0
    ends = {"embed_tokens": vocabulary + hidden, "lm_head": vocabulary / run.ranks.output + hidden}
    values += sum(size for name, size in ends.items() if name in modules)
    size = values * rank * run.lora.slots * (4 if run.dtype == "f32" else 2)
    if modules - _IN_LAYERS - _AT_THE_ENDS or model.is_mla or model.is_recurrent:
        return Span(round(size * 0.5), round(size), round(size * 2))  # these have projections of their own
    return Span.around(size, 0.02)
