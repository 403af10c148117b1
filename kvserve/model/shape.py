"""`model.shape` to a description, and back."""

from dataclasses import replace
from typing import Any

from kvserve.core.units import MIB, round_up, size_literal
from kvserve.model.description import Attention, Layer, Model, RecurrentState, Weights, latent_attention
from kvserve.profile.schema import LayerShape, Shape
from kvserve.profile.sections import keys_of, values_of

_COPIED = (
    *("family", "max_context", "dtype", "hidden_size", "ffn_size", "vocab_size", "tied_embeddings"),
    *("experts", "multimodal", "quantization", "weight_type", "checkpoint_kv"),
)
_USUAL_ROPE_DIM = 64


def describe_shape(shape: Shape) -> Model:
    base = {key: getattr(shape, key) for key in keys_of(LayerShape)}
    layers = [Layer(_attention(base))] * shape.layers
    for group in shape.groups:
        keys = base | {key: getattr(group, key) for key in group.given & base.keys()}
        attends = group.state is None if group.attention is None else group.attention
        layer = Layer(
            _attention(keys) if attends else None,
            RecurrentState(**values_of(group.state)) if group.state else None,
        )
        for number in group.layers:
            layers[number] = layer
    weights = Weights(shape.weights) if shape.weights else None
    return Model(tuple(layers), weights=weights, **{key: getattr(shape, key) for key in _COPIED})


def _attention(keys: dict[str, Any]) -> Attention:
    heads = keys["attention_heads"]
    if keys["kv_lora_rank"]:
        rope = keys["qk_rope_head_dim"]
        attention = latent_attention(heads, keys["kv_lora_rank"], _USUAL_ROPE_DIM if rope is None else rope)
    else:
        size = keys["head_dim"]
        attention = Attention(heads, keys["kv_heads"] or heads, size, keys["v_head_dim"] or size)
    return replace(
        attention,
        window=keys["sliding_window"] or keys["attention_chunk"],
        chunked=bool(keys["attention_chunk"] and not keys["sliding_window"]),
        sparse=keys["sparse"] or bool(keys["index_head_dim"] and attention.is_mla),
        index_head_dim=keys["index_head_dim"],
        compression=keys["compression"],
        sinks=keys["sinks"],
        shares_kv=keys["shares_kv"],
    )


def shape_of(model: Model) -> dict[str, Any]:
    """The `model.shape` that describes the same layers."""
    each = [_keys(attention) for attention in model.attentions] or [_keys(Attention(1, 1, 1, 1))]
    # A group can change a key but not unset it, so the base holds only keys that every layer has.
    base = {key: value for key, value in each[0].items() if all(key in keys for keys in each)}
    numbers: dict[Layer, list[int]] = {}
    for number, layer in enumerate(model.layers):
        numbers.setdefault(layer, []).append(number)
    groups = [{"layers": _ranges(at), **own} for layer, at in numbers.items() if (own := _group(layer, base))]
    shape: dict[str, Any] = {"layers": len(model.layers), **base}
    shape |= {key: getattr(model, key) for key in _COPIED if getattr(model, key)}
    if model.weights:
        shape["weights"] = size_literal(round_up(model.weights.total_bytes, MIB))
    return shape | ({"groups": groups} if groups else {})


def _keys(attention: Attention) -> dict[str, Any]:
    keys: dict[str, Any] = {"attention_heads": attention.heads}
    if rank := attention.latent_rank:
        keys |= {"kv_lora_rank": rank, "qk_rope_head_dim": attention.head_dim - rank}
    else:
        keys |= {"kv_heads": attention.kv_heads, "head_dim": attention.head_dim}
    optional = {
        "v_head_dim": attention.v_head_dim != attention.head_dim and attention.v_head_dim,
        "attention_chunk" if attention.chunked else "sliding_window": attention.window,
        **{
            key: getattr(attention, key)
            for key in ("sparse", "index_head_dim", "compression", "sinks", "shares_kv")
        },
    }
    return keys | {key: value for key, value in optional.items() if value}


def _group(layer: Layer, base: dict[str, Any]) -> dict[str, Any]:
    keys = _keys(layer.attention) if layer.attention else {}
    group = {key: value for key, value in keys.items() if base.get(key) != value}
    if layer.state:
        group["state"] = {key: value for key, value in vars(layer.state).items() if value is not None}
    if (layer.attention is None) == (layer.state is None):
        group["attention"] = layer.attention is not None
    return group


def _ranges(numbers: list[int]) -> str:
    step = numbers[1] - numbers[0] if len(numbers) > 2 else 0
    if step > 1 and numbers == list(range(numbers[0], numbers[-1] + 1, step)):
        return f"{numbers[0]}-{numbers[-1]}/{step}"
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return " ".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))
