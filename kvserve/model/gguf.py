"""A model's description from its GGUF headers, as llama.cpp reads them (src/models/ in 1.0)."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvserve.model.description import (
    MOST_LAYERS,
    Attention,
    Layer,
    Model,
    NotUnderstood,
    RecurrentState,
    Weights,
    latent_attention,
)
from kvserve.model.gguf_header import Header
from kvserve.model.metadata import Metadata

# llama.cpp keeps every layer of these at full length, even where the file names a window.
_PLAIN = ["llama", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "gemma", "phi2", "phi3", "phimoe", "mistral3", "command-r", "granite", "granitemoe", "glm4", "glm4moe", "chatglm", "starcoder", "starcoder2", "stablelm", "olmo", "olmoe", "internlm2", "minicpm", "falcon", "gpt2", "gptneox", "smollm3", "seed_oss", "minimax-m2", "nemotron", "exaone", "ernie4_5", "ernie4_5-moe", "hunyuan-moe", "hunyuan-dense", "deepseek", "deepseek2", "grok", "dbrx", "apertus", "deci"]
# Every Nth layer is full, and the window where the file may leave it out. Both live in the engine's code.
_WINDOWED = {
    "gemma2": (2, 4096), "gemma3": (6, None), "gemma3n": (5, None), "gemma4": (6, None),
    "gpt-oss": (2, None), "cohere2": (4, None), "olmo2": (4, None), "llama4": (4, 8192),
}
_GATED_DELTA = ("qwen35", "qwen35moe", "qwen3next")
_MAMBA = ("mamba", "mamba2", "jamba", "granitehybrid", "nemotron_h", "nemotron_h_moe")
_GEMMA3N_CACHED_LAYERS = 20
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Every file of the model that this file is part of, the first one first."""
    split = _SPLIT.fullmatch(name)
    if not split or not int(split[3]):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[3]}{split[4]}" for number in range(1, int(split[3]) + 1)]


def describe_gguf(headers: Sequence[Header]) -> Model:
    everything = Metadata(headers[0]["metadata"])
    family = everything.text("general.architecture")
    prefix = f"{family}."
    keys = Metadata({key.removeprefix(prefix): v for key, v in everything.items() if key.startswith(prefix)})
    parts: Counter[str] = Counter()
    for header in headers:
        parts.update(header["part_bytes"])
    blocks = min(keys.optional("block_count") or 0, MOST_LAYERS)
    widths = keys.get("feed_forward_length")
    widths = widths if isinstance(widths, list) else [keys.optional("feed_forward_length") or 0]
    routed = (keys.optional("expert_used_count") or 0) * (keys.optional("expert_feed_forward_length") or 0)
    layer_bytes = tuple(parts[f"blk.{index}"] for index in range(blocks))
    model = Model(
        family=family,
        max_context=keys.optional("context_length"),
        unscaled_context=keys.optional("rope.scaling.original_context_length"),
        dtype="f16",
        hidden_size=keys.optional("embedding_length"),
        ffn_size=max(routed, *(width for width in widths if isinstance(width, int)), 0) or None,
        vocab_size=keys.optional("vocab_size")
        or everything.section("tokenizer.ggml.tokens").optional("length"),
        tied_embeddings="output" not in parts,
        experts=keys.optional("expert_count") or 0,
        weights=Weights(parts.total(), 0.0, parts["token_embd"], parts["output"], layer_bytes),
        config=keys,
    )
    try:
        return replace(model, layers=tuple(_layers(keys, family)))
    except NotUnderstood as reason:
        return replace(model, unknown_reason=str(reason))


def _layers(keys: Metadata, family: str | None) -> list[Layer]:
    if family is None or family not in (*_PLAIN, *_WINDOWED, *_GATED_DELTA, *_MAMBA):
        raise NotUnderstood(
            f"kvserve has no cache formula for the GGUF architecture {family or '(not named)'}"
        )
    # Layers for multi-token prediction come last, and keep no cache in ordinary decoding.
    count = keys.number("block_count") - (keys.optional("nextn_predict_layers") or 0)
    if not 0 < count <= MOST_LAYERS:
        raise NotUnderstood(f"it claims {count} layers")
    heads = _each(keys, "attention.head_count", count, [0] * count)
    kv_heads = _each(keys, "attention.head_count_kv", count, heads)
    ffn = _each(keys, "feed_forward_length", count, [0] * count)
    windows = _windows(keys, family, count)
    shared = keys.optional("attention.shared_kv_layers") or 0
    first_shared = _GEMMA3N_CACHED_LAYERS if family == "gemma3n" else count - shared
    every = keys.optional("full_attention_interval") or 4
    listed = keys.per_layer("attention.recurrent_layers", count)
    layers = []
    for index in range(count):
        if family in _GATED_DELTA and (listed[index] if listed else (index + 1) % every):
            layers.append(Layer(state=_state(keys, "gated-delta")))
        elif heads[index] and kv_heads[index]:
            attention = _attention(keys, heads[index], kv_heads[index], windows[index])
            chunked = family == "llama4" and bool(windows[index])
            shares = index >= first_shared
            layers.append(
                Layer(replace(attention, chunked=chunked, sinks=family == "gpt-oss", shares_kv=shares))
            )
        elif family in _MAMBA and not (family.startswith("nemotron_h") and ffn[index]):
            layers.append(Layer(state=_state(keys, "mamba")))
        else:
            layers.append(Layer())
    if not any(layer.attention or layer.state for layer in layers):
        raise NotUnderstood("its metadata names no attention heads")
    return layers


def _each(keys: Metadata, key: str, count: int, default: list[int]) -> list[int]:
    values = keys.per_layer(key, count) or ([keys[key]] * count if key in keys else default)
    if not all(isinstance(value, int) and 0 <= value < 2**31 for value in values):
        raise NotUnderstood(f"its {key} is no whole number")
    return values


def _windows(keys: Metadata, family: str, count: int) -> list[int | None]:
    every, usual = _WINDOWED.get(family, (1, None))
    window = keys.optional("attention.sliding_window") or usual
    if family not in _WINDOWED or keys.get("attention.sliding_window") == 0:
        window = None
    every = keys.optional("attention.sliding_window_pattern") or every
    local = keys.per_layer("attention.sliding_window_pattern", count)
    return [window if is_local else None for is_local in local or [(at + 1) % every for at in range(count)]]


def _attention(keys: Metadata, heads: int, kv_heads: int, window: int | None) -> Attention:
    if keys.optional("attention.key_length_mla"):
        return latent_attention(
            heads, keys.number("attention.kv_lora_rank"), keys.number("rope.dimension_count")
        )
    sizes = [
        keys.optional(f"attention.{side}_length{'_swa' if window else ''}", f"attention.{side}_length")
        or max(1, keys.number("embedding_length") // heads)
        for side in ("key", "value")
    ]
    return Attention(heads, kv_heads, sizes[0], sizes[1], window)


def _state(keys: Metadata, kind: str) -> RecurrentState:
    inner, size = keys.number("ssm.inner_size"), keys.number("ssm.state_size")
    groups = keys.optional("ssm.group_count") or 0
    return RecurrentState(
        kind, (keys.number("ssm.conv_kernel") - 1) * (inner + 2 * groups * size), inner * size
    )
