"""The size of the weights, estimated from config.json when no file sizes can be had."""

import re
from collections import Counter
from fnmatch import translate

from kvserve.model.config_layers import nemotron_pattern
from kvserve.model.description import Attention, Layer, Model, Weights
from kvserve.model.families import BY_CONFIG, Cache, Family
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

# Bytes per value with scales: FP8 per 16 for nvfp4, one byte per 32 for mxfp4, a group of 128 for integers.
_BYTES = {"fp8": 1.0, "int8": 1.02, "nvfp4": 0.5625, "mxfp4": 0.53125}
_PLAIN_ERROR, _QUANTIZED_ERROR, _MIXED_ERROR = 0.005, 0.02, 0.15
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")
_MODULE_NAMES = {
    "attention": ("self_attn", "self_attn.q_proj", "self_attn.o_proj"),
    "recurrent": ("linear_attn", "linear_attn.out_proj", "mixer.in_proj"),
    "dense": ("mlp.down_proj", "feed_forward.down_proj"),
    "shared": ("mlp.shared_experts", "mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"),
}


def expert_counts(config: Metadata) -> tuple[int, int, int]:
    """Routed experts in a layer, the width of one, and how many one token uses."""
    experts = config.optional("n_routed_experts", "num_local_experts", "num_experts") or 0
    width = config.optional("moe_intermediate_size", "intermediate_size") or 0
    active = config.optional("num_experts_per_tok", "experts_per_token", "top_k_experts") or 0
    return (experts, width, active) if experts > 1 else (0, 0, 0)


def estimate_weights(model: Model, outer: Metadata, scheme: Metadata) -> Weights:
    config, family = Metadata(model.config), BY_CONFIG[model.family or ""]
    hidden = config.number("hidden_size", "n_embd")
    plain = 4 if model.dtype == "f32" else 2
    values: Counter[str] = Counter()
    for index, layer in enumerate(model.layers):
        if layer.attention:
            values["attention"] += _attention_values(layer.attention, config, hidden, family)
        values["recurrent"] += _recurrent_values(layer, config, hidden)
        values.update(_feed_forward_values(index, config, hidden, family))
    quantized = _quantized_bytes(model.weight_type, scheme)
    kept = _kept_plain(scheme, len(model.layers) // 2)
    body = sum(count * (plain if part in kept else quantized or plain) for part, count in values.items())
    embedding = (model.vocab_size or config.number("vocab_size")) * hidden * plain
    output = 0 if model.tied_embeddings else embedding
    per_layer_inputs = (config.optional("hidden_size_per_layer_input") or 0) * len(model.layers)
    extras = per_layer_inputs * (config.optional("vocab_size_per_layer_input") or 0) + _encoder_values(outer)
    is_mixed = "MIXED" in str(scheme.get("quant_algo")) or (model.quantization and not quantized)
    if is_mixed or per_layer_inputs:
        error = _MIXED_ERROR
    else:
        error = _QUANTIZED_ERROR if quantized or model.multimodal else _PLAIN_ERROR
    return Weights(round(body + embedding + output + extras * plain), error, embedding, output)


def _quantized_bytes(weight_type: str | None, scheme: Metadata) -> float | None:
    if weight_type is None or weight_type in _BYTES:
        return _BYTES.get(weight_type or "")
    bits = int(weight_type.removeprefix("int"))
    groups = scheme.section("config_groups")
    listed = (groups.section(name).section("weights").optional("group_size") for name in groups)
    group = scheme.optional("group_size") or next(listed, None) or 128
    zero_point = 0 if groups else bits
    return (bits + (16 + zero_point) / group) / 8


def _kept_plain(scheme: Metadata, layer: int) -> set[str]:
    """The parts that the scheme leaves unquantized, judged by one layer from the middle."""
    listed = (scheme[key] for key in _EXCLUSION_KEYS if isinstance(scheme.get(key), list))
    entries = [entry for entries in listed for entry in entries if isinstance(entry, str)]
    # The checkpoint's regular expressions are read as globs: they are not ours to run.
    globs = {
        entry.removeprefix("re:").replace(".*", "*") if entry[:3] == "re:" else entry for entry in entries
    }
    relevant = [glob for glob in globs if "*" in glob or f".{layer}." in glob]
    excluded = re.compile("|".join(translate(f"*{glob.split('layers.')[-1]}") for glob in relevant) or "$^")
    return {
        part
        for part, names in _MODULE_NAMES.items()
        if any(excluded.match(f"{layer}.{name}") for name in names)
    }


def _attention_values(attention: Attention, config: Metadata, hidden: int, family: Family) -> int:
    heads = attention.heads
    if attention.latent_rank is None:
        gated = config.get("attn_output_gate", Quirk.GATED_ATTENTION in family.quirks)
        query_and_output = heads * attention.head_dim * (3 if gated else 2)
        one_matrix = config.get("attention_k_eq_v") and not attention.window
        return hidden * (
            query_and_output + attention.kv_heads * attention.head_dim * (1 if one_matrix else 2)
        )
    rank, plain_dim = attention.latent_rank, config.number("qk_nope_head_dim")
    value_dim, query_rank = config.optional("v_head_dim") or plain_dim, config.optional("q_lora_rank")
    queries = heads * (plain_dim + attention.head_dim - rank)
    indexer = (
        (attention.index_head_dim or 0) * (config.optional("index_n_heads") or 0) * (query_rank or hidden)
    )
    return (
        (query_rank * (hidden + queries) if query_rank else hidden * queries)
        + hidden * attention.head_dim
        + rank * heads * (plain_dim + value_dim)
        + heads * value_dim * hidden
        + indexer
    )


def _recurrent_values(layer: Layer, config: Metadata, hidden: int) -> int:
    if layer.state is None:
        return 0
    is_mamba = layer.state.kind == "mamba"
    kernel = config.number("conv_kernel" if is_mamba else "linear_conv_kernel_dim")
    inner = layer.state.ssm_values // config.number("ssm_state_size" if is_mamba else "linear_key_head_dim")
    return hidden * (layer.state.conv_values // max(1, kernel - 1) + 2 * inner)


def _feed_forward_values(index: int, config: Metadata, hidden: int, family: Family) -> dict[str, int]:
    experts, width, _ = expert_counts(config)
    dense = config.optional("intermediate_size_mlp", "intermediate_size", "ffn_dim", "n_inner") or 4 * hidden
    shared = config.optional("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    shared_experts = 1 if Quirk.ONE_SHARED_EXPERT in family.quirks else config.optional("n_shared_experts")
    shared = shared or width * (shared_experts or 0)
    matrices = 2 if Quirk.UNGATED_FFN in family.quirks else 3
    if family.cache is Cache.MAMBA_ATTENTION_OR_FFN:
        letter = nemotron_pattern(config)[index]
        is_routed, is_dense = letter == "E", letter == "-"
    else:
        step = config.optional("interleave_moe_layer_step", "decoder_sparse_step") or 1
        first = config.optional("first_k_dense_replace") or 0
        is_routed = bool(experts) and index >= first and (index + 1) % step == 0
        is_dense = not is_routed or Quirk.DENSE_BESIDE_EXPERTS in family.quirks
    expert_input = config.optional("moe_latent_size") or hidden
    return {
        "dense": matrices * hidden * dense * is_dense,
        "experts": matrices * expert_input * width * experts * is_routed,
        "shared": matrices * hidden * shared * is_routed,
    }


def _encoder_values(outer: Metadata) -> int:
    vision = outer.section("vision_config")
    depth = vision.optional("depth", "num_hidden_layers", "vt_num_hidden_layers") or 0
    hidden = vision.optional("vt_hidden_size", "embed_dim", "hidden_size") or 0
    width = vision.optional("vt_intermediate_size", "intermediate_size") or 4 * hidden
    return depth * hidden * (4 * hidden + 2 * width)
