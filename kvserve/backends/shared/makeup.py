"""The parts of a checkpoint, of its draft and of its adapters, as vLLM and SGLang split them over GPUs."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.model.config_weights import compressed_values, encoder_values, expert_counts
from kvserve.model.description import FEED_FORWARD_PARTS, PART_NAMES, Attention, Layer, Model, Parts
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_USUAL_DRAFT_VOCABULARY = 32_000
_EMPTY: Parts = dict.fromkeys(PART_NAMES, 0)
_LOW_RANK_KEYS = ("q_lora_rank", "o_lora_rank", "o_groups", "index_n_heads")


class Makeup:
    """A model's weights by the way that they are split. The feed-forwards are what the other parts leave."""

    def __init__(self, model: Model, total: int, plain: int) -> None:
        self._model, self._config, self._hidden = model, Metadata(model.config), model.hidden_size or 0
        self.embedding = min(plain * (model.vocab_size or 0) * self._hidden, total // 2)
        self.output = 0 if model.tied_embeddings else self.embedding
        self.tower = plain * encoder_values(Metadata({"vision_config": model.vision_config}))
        self.body = max(0, total - self.embedding - self.output - self.tower)
        self._is_compressed = model.is_compressed and all(map(self._config.optional, _LOW_RANK_KEYS))
        parts = model.parts if len(model.parts) == len(model.layers) else self._guessed(plain)
        sums = {name: sum(each[name] for each in parts) for name in PART_NAMES}
        values = sum(self._attention(layer.attention, 1) for layer in model.layers if layer.attention)
        self._width = sums["attention"] / max(1, values)
        fixed = sum(sums[name] for name in PART_NAMES if name not in FEED_FORWARD_PARTS)
        self._stretch = max(0, self.body - fixed) / max(1, sum(sums[name] for name in FEED_FORWARD_PARTS))
        self._scale = min(1.0, self.body / max(1, fixed))
        # A layer for multi-token prediction follows the others, and is like the heaviest.
        self._parts = (*parts, max(parts, key=lambda each: each["experts"], default=_EMPTY))

    def _guessed(self, plain: int) -> list[Parts]:
        """Without a config's figures, all feed-forwards are taken to be alike."""
        # Checkpoints in FP4 mostly keep their attention unquantized.
        bits = (self._model.weight_type or "").removeprefix("fp").removeprefix("int")
        width, name = (
            int(bits) / 8 if bits.isdigit() else plain,
            "experts" if self._model.experts else "dense",
        )
        parts: list[Parts] = []
        for layer in self._model.layers:
            # With the usual kernel of 4, and keys of 128.
            state = self._hidden * (own.conv_values / 3 + own.ssm_values / 64) if (own := layer.state) else 0
            attention = self._attention(layer.attention, 1) if layer.attention else 0
            parts.append(_EMPTY | {"attention": attention * width, "recurrent": state * width, name: 1})
        return parts

    def _attention(self, attention: Attention, ranks: int) -> float:
        hidden, heads, config = self._hidden, attention.heads / ranks, self._config
        if attention.latent_rank is None:
            matrices = 3 if self._model.has(Quirk.GATED_ATTENTION) else 2
            return hidden * attention.head_dim * (matrices * heads + 2 * max(1, attention.kv_heads / ranks))
        if self._is_compressed:
            return compressed_values(attention, config, hidden, ranks)
        plain, value = (config.optional(key) or 128 for key in ("qk_nope_head_dim", "v_head_dim"))
        query_rank, rank = config.optional("q_lora_rank"), attention.latent_rank
        indexer = (attention.index_head_dim or 0) * (config.optional("index_n_heads") or 0)
        on_every_gpu = hidden * ((query_rank or 0) + attention.head_dim) + indexer * (query_rank or hidden)
        queries = (query_rank or hidden) * (plain + attention.head_dim - rank)
        return on_every_gpu + heads * (queries + rank * (plain + value) + value * hidden)

    def experts(self, index: int) -> float:
        """The routed experts of a layer, on all GPUs together."""
        return self._parts[index]["experts"] * self._stretch

    def layer(self, index: int, layer: Layer, attention: int, dense: int, routed: int) -> float:
        """On one GPU, where so many share each of its parts."""
        own = self._parts[index]
        mixer = self._attention(layer.attention, attention) * self._width if layer.attention else 0
        mixer += own["recurrent"] / attention if layer.state else 0
        feed_forward = own["dense"] / dense + (own["shared"] + own["experts"]) / routed
        return (mixer + own["copied"]) * self._scale + feed_forward * self._stretch


def has_mtp_layers(model: Model) -> bool:
    return any(model.config.get(key) for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers"))


def head_layers(model: Model, draft: Model | None) -> list[Attention]:
    """A head that is part of the model, or that was not read, is one layer like the model's widest."""
    if draft and draft.layers and not has_mtp_layers(draft):
        return [layer.attention for layer in draft.layers if layer.attention]
    return sorted(model.attentions, key=lambda each: (not each.window, each.index_head_dim or 0))[-1:]


def head_values(model: Model, draft: Model, tensor: int, *, is_eagle3: bool) -> float:
    """An EAGLE head on one GPU, with its output and without its embedding."""
    hidden = model.hidden_size or 0
    # EAGLE-3 reads the embedding beside the hidden state, and three of the model's layers.
    inputs, joined = (2, 3) if is_eagle3 else (1, 2)
    stated = Metadata(draft.config).optional("draft_vocab_size")
    vocabulary = stated or (draft.layers and model.vocab_size) or _USUAL_DRAFT_VOCABULARY
    width = 3 * (draft.ffn_size or model.ffn_size or 4 * hidden)
    per_layer = (
        width + (inputs * (each.heads + 2 * each.kv_heads) + each.heads) * min(each.head_dim, 256)
        for each in head_layers(model, draft)
    )
    return hidden * ((sum(per_layer) + vocabulary) / tensor + joined * hidden)


def adapter_widths(
    model: Model, layer: Layer, attention: int, tensor: int, groups: int
) -> Iterator[tuple[str, float]]:
    """Inputs and outputs of a layer's modules on one GPU, with the experts in so many groups.

    Each matrix of a fused module has its own copy of the input.
    """
    hidden = model.hidden_size or 0
    if own := layer.attention:
        queries = own.heads * own.head_dim / attention
        keys = max(1, own.kv_heads / attention) * own.head_dim
        yield "qkv_proj", 3 * hidden + queries + 2 * keys
        yield "o_proj", queries + hidden
    experts, width, _ = expert_counts(Metadata(model.config))
    copies = experts / groups if experts else 1
    inner = width * groups / tensor if experts else (model.ffn_size or 4 * hidden) / tensor
    yield "gate_up_proj", copies * 2 * (hidden + inner)
    yield "down_proj", copies * (hidden + inner)


def stated_ranks(request: Request) -> list[int | None]:
    return [Metadata(known.model.config).optional("r") for known in request.adapters.values()]
