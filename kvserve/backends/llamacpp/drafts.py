"""The layers that a draft's context runs (create_memory in src/llama-model.cpp)."""

from contextlib import suppress
from dataclasses import replace

from kvserve.model.description import Layer, Model, NotUnderstood
from kvserve.model.gguf_layers import layers_of
from kvserve.model.metadata import Metadata


def prediction_layers(model: Model) -> int:
    return min(Metadata(model.config).optional("nextn_predict_layers") or 0, len(model.layers))


def prediction_model(model: Model) -> Model:
    """Only the layers for multi-token prediction keep a cache here. They attend as the model's own do."""
    count, kinds = len(model.layers), model.attentions
    if not kinds:
        return replace(model, layers=())
    local = model.config.get("attention.sliding_window_pattern")
    slides = [*local[count:], False] if isinstance(local, list) else [False]
    kind = next((each for each in reversed(kinds) if bool(each.window) == bool(slides[0])), kinds[-1])
    layer = Layer(replace(kind, shares_kv=False, index_head_dim=None))
    return replace(model, layers=(*[Layer()] * count, *[layer] * (prediction_layers(model) or 1)), config={})


def draft_model(draft: Model, target: Model, uses_mtp: bool) -> Model:
    """Some drafts are no models by themselves, and so have no family."""
    keys = Metadata(draft.config)
    if draft.family == "eagle3":
        with suppress(NotUnderstood):
            return replace(draft, layers=layers_of(keys, "llama"))
    if draft.family == "gemma4-assistant":  # it reads the target's cache
        last = target.layers[-(keys.optional("block_count") or 1) :]
        layers = (Layer(each.attention and replace(each.attention, shares_kv=True)) for each in last)
        return replace(draft, layers=tuple(layers), config={})
    return prediction_model(draft) if uses_mtp else draft
