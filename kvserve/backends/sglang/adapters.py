"""SGLang's LoRA slots. Each is as large as the highest rank on every module that some adapter changes."""

from collections.abc import Iterator

from kvserve.backends.sglang.layout import stages
from kvserve.backends.sglang.resolve import Run
from kvserve.core.memory import Span
from kvserve.model.config_weights import expert_counts
from kvserve.model.description import Layer
from kvserve.model.metadata import Metadata

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}
_IN_LAYERS = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj"}
_AT_THE_ENDS = {"embed_tokens", "lm_head"}


def stated_ranks(run: Run) -> dict[str, int | None]:
    return {name: Metadata(known.model.config).optional("r") for name, known in run.request.adapters.items()}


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
    model, stated = run.request.model, list(stated_ranks(run).values())
    if not run.lora:
        return Span.exactly(0)
    rank = run.lora.rank or (max(filter(None, stated), default=None) if all(stated) else None)
    modules, hidden = _modules(run), model.hidden_size
    if not rank or not modules or not hidden or not model.layers:
        return None
    values = max(
        sum(size for layer in stage for name, size in _widths(run, layer, hidden) if name in modules)
        for stage in stages(run.request)
    )
    vocabulary = model.vocab_size or 0
    ends = {"embed_tokens": vocabulary + hidden, "lm_head": vocabulary / run.ranks.output + hidden}
    values += sum(size for name, size in ends.items() if name in modules)
    size = values * rank * run.lora.slots * (4 if run.dtype == "f32" else 2)
    if modules - _IN_LAYERS - _AT_THE_ENDS or model.is_mla or model.is_recurrent:
        return Span(round(size * 0.5), round(size), round(size * 2))  # these have projections of their own
    return Span.around(size, 0.02)


def _widths(run: Run, layer: Layer, hidden: int) -> Iterator[tuple[str, float]]:
    """Inputs and outputs on one GPU. Each matrix of a fused module has its own copy of the input."""
    model, ranks = run.request.model, run.ranks
    if attention := layer.attention:
        queries = attention.heads * attention.head_dim / ranks.attention
        keys = max(1, attention.kv_heads / ranks.attention) * attention.head_dim
        yield "qkv_proj", 3 * hidden + queries + 2 * keys
        yield "o_proj", queries + hidden
    experts, width, _ = expert_counts(Metadata(model.config))
    copies = experts / ranks.experts if experts else 1
    inner = width * ranks.experts / ranks.tensor if experts else (model.ffn_size or 4 * hidden) / ranks.tensor
    yield "gate_up_proj", copies * 2 * (hidden + inner)
    yield "down_proj", copies * (hidden + inner)
