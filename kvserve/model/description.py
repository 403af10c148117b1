"""One description of a model, whatever it was read from."""

from dataclasses import field, replace
from functools import cached_property

from kvserve.core.records import record
from kvserve.model.families import has_quirk
from kvserve.model.quirks import Quirk

MOST_LAYERS = 4096
INDEXED_COMPRESSION = 4

Tensors = tuple[tuple[str, int], ...]
"""Names and bytes."""
Parts = dict[str, float]
"""The bytes of a layer, by the names in PART_NAMES. `copied` is what no GPUs divide."""
FEED_FORWARD_PARTS = ("dense", "shared", "experts")
PART_NAMES = ("attention", "recurrent", *FEED_FORWARD_PARTS, "copied")


class NotUnderstood(Exception):
    """The metadata describes something that kvserve has no formula for."""


@record
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    """MLA keeps one latent per token: kv_heads is 1, head_dim is rank + RoPE part, and this is 0."""
    window: int | None = None
    chunked: bool = False
    """The window is a fixed chunk (Llama 4), not a sliding one."""
    latent_rank: int | None = None
    sparse: bool = False
    """Sparse MLA."""
    index_head_dim: int | None = None
    """Set on the layers that keep an indexer cache of their own."""
    compression: int | None = None
    """Beside its window, it keeps one entry for every so many tokens (DeepSeek-V4). Keys serve as values."""
    sinks: bool = False
    shares_kv: bool = False
    """Reads an earlier layer's cache, and keeps none."""

    @property
    def is_mla(self) -> bool:
        return self.latent_rank is not None

    def compressed(self, ratio: int, index_head_dim: int) -> "Attention":
        """As a layer of DeepSeek-V4. Only the lightly compressed ones pick their entries with an indexer."""
        indexer = index_head_dim if ratio == INDEXED_COMPRESSION else None
        latent = latent_attention(self.heads, self.head_dim, 0)
        return replace(
            latent, window=self.window, sparse=True, compression=ratio or None, index_head_dim=indexer
        )


@record
class RecurrentState:
    """What one layer keeps for one request, however long."""

    kind: str
    """mamba, gated-delta, conv (a short convolution alone) or linear (any other)."""
    conv_values: int
    ssm_values: int
    ssm_dtype: str | None = None
    """The type that the model asks for; else the engine's default applies."""

    @classmethod
    def kimi_delta(cls, heads: int, size: int, kernel: int) -> "RecurrentState":
        """Queries, keys and values each have a convolution."""
        return cls("gated-delta", 3 * (kernel - 1) * heads * size, heads * size * size, "f32")


@record
class Layer:
    attention: Attention | None = None
    state: RecurrentState | None = None

    @property
    def cache(self) -> Attention | None:
        """The attention, if this layer keeps keys and values of its own."""
        return self.attention if self.attention and not self.attention.shares_kv else None


@record
class Weights:
    total_bytes: int
    error: float = 0.0
    """0 for file sizes; else the share by which this estimate from the config may be off."""
    embedding_bytes: int | None = None
    tensors: Tensors = ()
    """Known only from a GGUF's tensor table."""


@record
class Model:
    """None, and no layers, are unknown."""

    layers: tuple[Layer, ...] = ()
    unknown_reason: str | None = None
    needed_repair: str | None = None
    """Why only Ollama's patched llama.cpp loads this GGUF."""
    family: str | None = None
    """`model_type` of config.json (of the text part, in a wrapper), or a GGUF's architecture."""
    architecture: str | None = None
    """The class that config.json names, by which vLLM and SGLang find its code."""
    has_own_code: bool = False
    max_context: int | None = None
    unscaled_context: int | None = None
    """Where the model's own RoPE scaling is part of max_context: the length that it multiplies."""
    dtype: str = "bf16"
    hidden_size: int | None = None
    ffn_size: int | None = None
    """The widest feed-forward that one token passes: the dense one, or all of its experts."""
    vocab_size: int | None = None
    tied_embeddings: bool = False
    experts: int = 0
    multimodal: bool = False
    weights: Weights | None = None
    quantization: str | None = None
    """`quant_method` of config.json: awq, fp8, modelopt, compressed-tensors and so on."""
    weight_type: str | None = None
    """fp8, nvfp4, mxfp4, int8 or int4."""
    weight_block: int = 1
    """The side of the square of FP8 weights that shares one scale."""
    checkpoint_kv: str | None = None
    """The cache type that the checkpoint declares, and has scales for."""
    scheme_omits_kv: bool = False
    """config.json has a quantization scheme with no cache type, whatever hf_quant_config.json declares."""
    config: dict[str, object] = field(default_factory=dict, compare=False, repr=False)
    """The text part of config.json, or a GGUF's metadata, for rules that need one more key."""
    vision_config: dict[str, object] = field(default_factory=dict, compare=False, repr=False)
    parts: tuple[Parts, ...] = field(default=(), compare=False, repr=False)
    """Of each layer, as far as config.json tells."""

    def has(self, *quirks: Quirk) -> bool:
        """Whether its family has any of them."""
        return any(has_quirk(self.family or "", quirk) for quirk in quirks)

    def unsized(self, reason: str) -> "Model":
        return replace(self, layers=(), unknown_reason=reason)

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """Each kind of attention once, in the order of first use."""
        return tuple(dict.fromkeys(layer.attention for layer in self.layers if layer.attention))

    @property
    def tensors(self) -> Tensors:
        return self.weights.tensors if self.weights else ()

    @property
    def is_mla(self) -> bool:
        return any(attention.is_mla for attention in self.attentions)

    @property
    def is_sparse(self) -> bool:
        return any(attention.sparse for attention in self.attentions)

    @property
    def has_indexer(self) -> bool:
        return any(attention.index_head_dim for attention in self.attentions)

    @property
    def is_compressed(self) -> bool:
        return any(attention.compression for attention in self.attentions)

    @property
    def has_sinks(self) -> bool:
        return any(attention.sinks for attention in self.attentions)

    @property
    def has_window(self) -> bool:
        return any(attention.window for attention in self.attentions)

    @cached_property
    def is_recurrent(self) -> bool:
        return any(layer.state for layer in self.layers)


def latent_attention(heads: int, rank: int, rope_dim: int) -> Attention:
    return Attention(heads, kv_heads=1, head_dim=rank + rope_dim, v_head_dim=0, latent_rank=rank)
