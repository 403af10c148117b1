"""The weights on the fullest GPU: the model's share, a draft, and the slots for adapters."""

from typing import NamedTuple

from kvserve.backends.sglang import overheads
from kvserve.backends.sglang.adapters import adapter_bytes
from kvserve.backends.sglang.layout import draft_layers, stages
from kvserve.backends.sglang.resolve import Run
from kvserve.backends.shared.makeup import Makeup, has_mtp_layers, head_values
from kvserve.core.memory import Span
from kvserve.core.units import round_up
from kvserve.model.description import Layer, Model

QUANTIZES_ON_LOADING = {
    "fp8": 1.0,
    "w8a8_fp8": 1.0,
    "mxfp8": 1.03,
    "fp8wo": 1.0,
    "int8wo": 1.0,
    "int8dq": 1.0,
}
"""Bytes per value of the layers, by the value of --quantization or --torchao-config."""
_NOTHING = Span.exactly(0)
_LEAST_SHARE_OF_FILES = 0.75


class Loaded(NamedTuple):
    """None is unknown."""

    model: Span | None
    draft: Span | None
    adapters: Span | None
    tower: int = 0
    offloaded: int = 0
    staged: int = 0
    """The layer that is brought back from the host while it runs."""

    @property
    def total(self) -> Span | None:
        return (
            self.model + self.draft + self.adapters if self.model and self.draft and self.adapters else None
        )


def loaded_of(run: Run) -> Loaded:
    """SGLang was asked before it would quantize, offload or repack anything, and without adapters."""
    predicted, model = _predicted(run), run.request.model
    if not run.said:
        return predicted
    loaded = predicted._replace(draft=Span.exactly(run.said.draft))
    built, padding = run.said.weights, 1.1 if model.weight_type == "mxfp4" else 1
    # SGLang tells some experts' type by the files' headers, and takes the narrowest before the download.
    has_files = model.weights and not model.weights.error
    is_misread = has_files and predicted.model and built < _LEAST_SHARE_OF_FILES * predicted.model.low
    if run.quantization or run.offloaded_weights or is_misread:
        return loaded
    return loaded._replace(model=Span(built, built, round(built * padding)) + overheads.leftovers(model))


def _predicted(run: Run) -> Loaded:
    request, model, ranks = run.request, run.request.model, run.ranks
    adapters = adapter_bytes(run)
    if (whole := _whole(run, model)) is None:
        return Loaded(None, None, adapters)
    makeup = Makeup(model, whole.likely, _plain_width(run))
    narrowing = _narrowing(run)
    tower = 0 if run.media.drops_tower else makeup.tower / ranks.tower
    parts, shares, first = stages(request), [], 0
    split = ranks.attention, ranks.dense, ranks.tensor
    for at, stage in enumerate(parts):
        layers = sum(makeup.layer(first + index, layer, *split) for index, layer in enumerate(stage))
        is_last, first = at == len(parts) - 1, first + len(stage)
        # A tied output on another stage is a copy of the embedding.
        output = (makeup.embedding if at else makeup.output) / ranks.output * is_last
        ends = makeup.embedding / ranks.attention * (at == 0) + output + tower
        shares.append((layers if model.layers else makeup.body / ranks.tensor / _stage_count(run), ends))
    layers, ends = max(shares, key=sum)
    kept = Span(*(round(layers * each + ends) for each in narrowing))
    part = Span(
        round(kept.low * whole.low / whole.likely), kept.likely, round(kept.high * whole.high / whole.likely)
    )
    draft = _draft(run, makeup)
    if not request.gpus:
        return Loaded(part, draft, adapters, round(tower))
    if ranks.tensor > 1:
        # Norms and routers are on every GPU, and a checkpoint may keep the copied attention at 16 bits.
        doubt = 0.15 if run.replicas > 1 and model.weight_type not in (None, "fp8") else 0.03
        part = Span(round(part.low * (1.03 - doubt)), part.likely, round(part.high * (1 + doubt)))
    offloaded = min(run.offloaded_weights, round(layers * narrowing[1]))
    staged = min(offloaded, round(layers * narrowing[1] / max(1, len(parts[-1]))))
    part = Span(*(max(0, size - offloaded) for size in (part.low, part.likely, part.high)))
    return Loaded(part + overheads.loading(model), draft, adapters, round(tower), offloaded, staged)


def _stage_count(run: Run) -> int:
    return run.request.options.parallel.pipeline if run.request.gpus else 1


def _plain_width(run: Run) -> int:
    return 4 if run.dtype == "f32" else 2


def _narrowing(run: Run) -> tuple[float, float, float]:
    """The low, likely and high share of the layers that is left after quantizing them on loading."""
    if not run.quantization:
        return 1, 1, 1
    if width := QUANTIZES_ON_LOADING.get(run.quantization):
        share = width / _plain_width(run)
        return share, share, share * 1.05
    return 0.25, 0.3 if "4" in run.quantization else 0.6, 1


def _whole(run: Run, model: Model) -> Span | None:
    if not model.weights or not model.weights.total_bytes:
        return None
    whole = Span.around(model.weights.total_bytes, model.weights.error)
    if not (model.weight_type or model.quantization):
        whole *= _plain_width(run) / (4 if model.dtype == "f32" else 2)
    if model.weight_type == "mxfp4" and run.request.gpus:
        # The kernels pad the experts: gpt-oss-20b took 1.17 times its files.
        hidden = model.hidden_size or 256
        padded = (round_up(hidden, 256) / hidden) ** 2
        whole = Span(whole.low, round(whole.likely * min(padded, 1.2)), round(whole.high * 1.2))
    if model.multimodal or has_mtp_layers(model):
        whole = Span(round(whole.low * 0.96), whole.likely, whole.high)  # files hold parts that may not load
    return whole if whole.likely else None


def _draft(run: Run, makeup: Makeup) -> Span | None:
    """A head loads an embedding and an output of its own, and gives them up only once the pool is sized."""
    model, ranks, known = run.request.model, run.ranks, run.request.draft
    method = run.drafting.method if run.drafting else "ngram"
    if method == "ngram":
        return _NOTHING
    draft = known.model if known else Model()
    if method == "draft":
        whole = _whole(run, draft) if draft.layers and not draft.is_recurrent else None
        return whole and whole * (1 / ranks.tensor)
    hidden, plain, attentions = model.hidden_size, _plain_width(run), draft_layers(run)
    if not hidden or not model.vocab_size or not attentions:
        return None
    embedding = makeup.embedding / ranks.attention
    if method == "mtp" and (not known or has_mtp_layers(draft)):
        layer = makeup.layer(
            len(model.layers), Layer(attentions[0]), ranks.attention, ranks.dense, ranks.tensor
        )
        ends = embedding + makeup.output / ranks.output + 2 * hidden**2 * plain
        # Checkpoints of 4 bits often keep this layer unquantized.
        widest = layer * (4 if model.weight_type not in (None, "fp8", "int8") else 1.1)
        return Span(round(ends + layer * 0.9), round(ends + (layer + widest) / 2.1), round(ends + widest))
    if (draft.hidden_size or hidden) != hidden or (method == "mtp" and not draft.layers):
        return None
    size = embedding + plain * head_values(model, draft, ranks.tensor, is_eagle3=method == "eagle3")
    if draft.layers:
        return Span.around(size, 0.03)
    return Span(round(size * 0.8), round(size), round(size * 1.2 + makeup.embedding / ranks.output))
