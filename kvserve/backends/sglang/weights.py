"""The weights on the fullest GPU: the model's share, a draft, and the slots for adapters."""

from typing import NamedTuple

from kvserve.backends.sglang import overheads
from kvserve.backends.sglang.adapters import adapter_bytes
from kvserve.backends.sglang.layout import draft_layers, has_mtp_layers, stages
from kvserve.backends.sglang.resolve import Ranks, Run
from kvserve.core.memory import Span
from kvserve.core.units import round_up
from kvserve.model.config_weights import encoder_values
from kvserve.model.description import Attention, Layer, Model
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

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
_USUAL_DRAFT_VOCABULARY = 32_000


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


class Makeup:
    """A model's weights by the way that they are split. The feed-forwards are what the other parts leave."""

    def __init__(self, model: Model, total: int, plain: int) -> None:
        self._model, self._config, self._hidden = model, Metadata(model.config), model.hidden_size or 0
        self.embedding = min(plain * (model.vocab_size or 0) * self._hidden, total // 2)
        self.output = 0 if model.tied_embeddings else self.embedding
        self.tower = plain * encoder_values(Metadata({"vision_config": model.vision_config}))
        self.body = max(0, total - self.embedding - self.output - self.tower)
        # Checkpoints in FP4 mostly keep their attention unquantized.
        bits = (model.weight_type or "").removeprefix("fp").removeprefix("int")
        self._width = int(bits) / 8 if bits.isdigit() else plain
        mixers = sum(self.mixer(layer, 1) for layer in model.layers)
        self._dense_layers = (self._config.optional("first_k_dense_replace") or 0) if model.experts else 0
        self._dense = 3 * self._hidden * (self._config.optional("intermediate_size") or 0) * self._width
        rest = self.body - mixers - self._dense_layers * self._dense
        self.feed_forward = max(0, rest) / max(1, len(model.layers) - self._dense_layers)
        self._scale = min(1.0, self.body / max(1, self.body - rest))

    def mixer(self, layer: Layer, ranks: int) -> float:
        """Attention and recurrent layers, on one of so many GPUs."""
        values = self._attention(layer.attention, ranks) if layer.attention else 0
        if layer.state:
            kernel = self._config.optional("linear_conv_kernel_dim", "conv_kernel") or 4
            size = self._config.optional("linear_key_head_dim", "ssm_state_size") or 128
            inputs = layer.state.conv_values / max(1, kernel - 1)
            values += self._hidden * (inputs + 2 * layer.state.ssm_values / size) / ranks
        return values * self._width

    def _attention(self, attention: Attention, ranks: int) -> float:
        hidden, heads, config = self._hidden, attention.heads / ranks, self._config
        if attention.latent_rank is None:
            matrices = 3 if self._model.has(Quirk.GATED_ATTENTION) else 2
            return hidden * attention.head_dim * (matrices * heads + 2 * max(1, attention.kv_heads / ranks))
        plain, value = (config.optional(key) or 128 for key in ("qk_nope_head_dim", "v_head_dim"))
        query_rank, rank = config.optional("q_lora_rank"), attention.latent_rank
        indexer = (attention.index_head_dim or 0) * (config.optional("index_n_heads") or 0)
        on_every_gpu = hidden * ((query_rank or 0) + attention.head_dim) + indexer * (query_rank or hidden)
        queries = (query_rank or hidden) * (plain + attention.head_dim - rank)
        return on_every_gpu + heads * (queries + rank * (plain + value) + value * hidden)

    def layer(self, index: int, layer: Layer, ranks: Ranks) -> float:
        is_dense = index < self._dense_layers
        own = self._dense / ranks.dense if is_dense else self.feed_forward / ranks.tensor
        return (self.mixer(layer, ranks.attention) + own) * self._scale


def loaded_of(run: Run) -> Loaded:
    request, model, ranks = run.request, run.request.model, run.ranks
    adapters = adapter_bytes(run)
    if (whole := _whole(run, model)) is None:
        return Loaded(None, None, adapters)
    makeup = Makeup(model, whole.likely, _plain_width(run))
    narrowing = _narrowing(run)
    tower = 0 if run.media.drops_tower else makeup.tower / ranks.tower
    parts, shares, first = stages(request), [], 0
    for at, stage in enumerate(parts):
        layers = sum(makeup.layer(first + index, layer, ranks) for index, layer in enumerate(stage))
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
        layer = makeup.layer(len(model.layers), Layer(attentions[0]), ranks)
        ends = embedding + makeup.output / ranks.output + 2 * hidden**2 * plain
        # Checkpoints of 4 bits often keep this layer unquantized.
        widest = layer * (4 if model.weight_type not in (None, "fp8", "int8") else 1.1)
        return Span(round(ends + layer * 0.9), round(ends + (layer + widest) / 2.1), round(ends + widest))
    if (draft.hidden_size or hidden) != hidden or (method == "mtp" and not draft.layers):
        return None
    # EAGLE-3 reads the embedding beside the hidden state, and three of the model's layers.
    inputs, joined = (2, 3) if method == "eagle3" else (1, 2)
    stated = Metadata(draft.config).optional("draft_vocab_size")
    vocabulary = stated or (model.vocab_size if draft.layers else _USUAL_DRAFT_VOCABULARY)
    width = 3 * (draft.ffn_size or model.ffn_size or 4 * hidden)
    per_layer = (
        width + (inputs * (each.heads + 2 * each.kv_heads) + each.heads) * min(each.head_dim, 256)
        for each in attentions
    )
    size = embedding + plain * hidden * ((sum(per_layer) + vocabulary) / ranks.tensor + joined * hidden)
    if draft.layers:
        return Span.around(size, 0.03)
    return Span(round(size * 0.8), round(size), round(size * 1.2 + makeup.embedding / ranks.output))
