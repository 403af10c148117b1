"""The size of the weights, estimated from config.json when no file sizes can be had."""

import re
from collections import Counter
from fnmatch import translate

from kvserve.model.config_kinds import Kind, kinds_of
from kvserve.model.config_states import mamba_width
from kvserve.model.description import PART_NAMES, Attention, Layer, Model, NotUnderstood, Parts, Weights
from kvserve.model.families import BY_CONFIG, Cache, Family
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

# Bytes per value with scales: FP8 per 16 for nvfp4, one byte per 32 for mxfp4, a group of 128 for integers.
_BYTES = {"fp8": 1.0, "int8": 1.02, "nvfp4": 0.5625, "mxfp4": 0.53125}
_PLAIN_ERROR, _QUANTIZED_ERROR, _MIXED_ERROR = 0.005, 0.02, 0.15
_EXCLUSION_KEYS = ("modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers")
_ACTIVE_EXPERT_KEYS = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token"),
    *("top_k_experts", "moe_k", "moe_top_k", "moe_topk"),
)
DENSE_WIDTH_KEYS = (
    *("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size"),
    *("ffn_dim", "ffn_hidden_size", "n_inner"),
)
_SHARED_WIDTH_KEYS = (
    *("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
    *("shared_intermediate_size", "share_expert_dim"),
)
_GATED_TOWERS = ("gemma4_vision", "pixtral")
_LISTED_MODULE = re.compile(
    r"(?P<output>lm_head)|(?<!mtp\.)layers\.(?P<layer>\d{1,4})\.(?:\w+\.(?P<shared>shared_expert)"
    r"|(?:\w+\.)?(?P<experts>experts)|(?P<attention>self_attn|mixer\.[qkvo]_proj)"
    r"|(?P<recurrent>linear_attn|mixer\.(?:in|out)_proj)|(?P<dense>(?:mlp|mixer)\.down_proj))"
)
_MODULE_NAMES = {
    "attention": ("self_attn", "self_attn.q_proj", "self_attn.o_proj"),
    "recurrent": ("linear_attn", "linear_attn.out_proj", "mixer.in_proj"),
    "dense": ("mlp.down_proj", "feed_forward.down_proj"),
    "shared": ("mlp.shared_experts", "mlp.shared_experts.down_proj", "mlp.shared_expert.down_proj"),
}


def expert_counts(config: Metadata) -> tuple[int, int, int]:
    """Routed experts in a layer, the width of one, and how many one token uses."""
    experts = config.optional("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts") or 0
    width = config.optional("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size") or 0
    active = config.optional(*_ACTIVE_EXPERT_KEYS) or 0
    return (experts, width, active) if experts > 1 else (0, 0, 0)


def estimate_weights(model: Model, outer: Metadata, scheme: Metadata) -> tuple[Weights, tuple[Parts, ...]]:
    config, family = Metadata(model.config), BY_CONFIG[model.family or ""]
    if Quirk.WEIGHTS_NOT_ESTIMATED in family.quirks:
        raise NotUnderstood("its weights do not follow from the usual keys")
    hidden = config.number("hidden_size", "n_embd", "n_embed")
    plain = 4 if model.dtype == "f32" else 2
    quantized = _quantized_bytes(model.weight_type, scheme)
    kept = {"copied", *_kept_plain(scheme, len(model.layers) // 2)}
    sizes = {part: plain if part in kept else quantized or plain for part in PART_NAMES}
    if config.get("expert_dtype") == "fp4":
        sizes["experts"] = min(sizes["experts"], _BYTES["nvfp4" if model.weight_type == "nvfp4" else "mxfp4"])
    listed, parts = _listed_bytes(scheme), []
    if listed:
        sizes = {part: 1 if scheme.get("weight_block_size") else plain for part in PART_NAMES} | {
            "copied": plain
        }
    for index, (layer, kind) in enumerate(zip(model.layers, kinds_of(config, family), strict=False)):
        values = Counter(_feed_forward_values(index, kind, config, hidden, family))
        values.update(_recurrent_values(layer, config, hidden))
        if layer.attention:
            values["attention"] = _attention_values(layer.attention, config, hidden, family)
            values["copied"] += _compressor_values(layer.attention, hidden)
        parts.append({part: values[part] * listed.get((index, part), sizes[part]) for part in PART_NAMES})
    body = sum(sum(each.values()) for each in parts)
    embedding = (model.vocab_size or config.number("vocab_size")) * hidden * plain
    output = 0 if model.tied_embeddings else embedding / plain * listed.get((0, "output"), plain)
    per_layer_inputs = (config.optional("hidden_size_per_layer_input") or 0) * len(model.layers)
    extras = per_layer_inputs * (config.optional("vocab_size_per_layer_input") or 0) + encoder_values(outer)
    extras += (model.max_context or 0) * hidden * (Quirk.LEARNED_POSITIONS in family.quirks)
    is_unlisted = "MIXED" in str(scheme.get("quant_algo")) and not listed
    is_mixed = is_unlisted or (model.quantization and not quantized)
    if is_mixed or per_layer_inputs or Quirk.WEIGHTS_ROUGHLY_ESTIMATED in family.quirks:
        error = _MIXED_ERROR
    else:
        error = _QUANTIZED_ERROR if quantized or model.multimodal else _PLAIN_ERROR
    return Weights(round(body + embedding + output + extras * plain), error, embedding), tuple(parts)


def _quantized_bytes(weight_type: str | None, scheme: Metadata) -> float | None:
    if weight_type is None or weight_type in _BYTES:
        return _BYTES.get(weight_type or "")
    bits = int(weight_type.removeprefix("int"))
    groups = scheme.section("config_groups")
    listed = (groups.section(name).section("weights").optional("group_size") for name in groups)
    group = scheme.optional("group_size") or next(listed, None) or 128
    zero_point = 0 if groups else bits
    return (bits + (16 + zero_point) / group) / 8


def _listed_bytes(scheme: Metadata) -> dict[tuple[int, str], float]:
    """A checkpoint of mixed precision lists its modules: the bytes of a value, by layer and part."""
    modules, listed = scheme.section("quantized_layers"), {}
    for name in modules:
        if (".experts." not in name or ".experts.0." in name) and (found := _LISTED_MODULE.search(name)):
            algorithm = (modules.section(name).text("quant_algo") or "").lower()
            size = next((size for kind, size in _BYTES.items() if kind in algorithm), None)
            if size is None:
                return {}
            listed[int(found["layer"] or 0), found.lastgroup or ""] = size
    return listed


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
    if family.cache is Cache.COMPRESSED:
        return compressed_values(attention, config, hidden)
    if attention.latent_rank is None:
        gated = config.get("attn_output_gate", Quirk.GATED_ATTENTION in family.quirks)
        query_and_output = heads * (attention.head_dim + attention.v_head_dim * (2 if gated else 1))
        one_matrix = config.get("attention_k_eq_v") and not attention.window
        keys_and_values = attention.head_dim + (0 if one_matrix else attention.v_head_dim)
        return hidden * (query_and_output + attention.kv_heads * keys_and_values)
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


def compressed_values(attention: Attention, config: Metadata, hidden: int, ranks: int = 1) -> int:
    """Queries and outputs pass through a low rank. Several GPUs divide only what belongs to the heads."""
    query_rank, queries = config.number("q_lora_rank"), attention.heads * attention.head_dim
    indexer = (attention.index_head_dim or 0) * config.number("index_n_heads")
    divided = query_rank * queries + config.number("o_lora_rank") * (
        queries + config.number("o_groups") * hidden
    )
    return divided // ranks + query_rank * (hidden + indexer) + hidden * attention.head_dim


def _compressor_values(attention: Attention, hidden: int) -> int:
    """Each projects keys and their scores, and is never quantized."""
    index = attention.index_head_dim or 0
    return hidden * (4 if index else 2) * (attention.head_dim + index) if attention.compression else 0


def _recurrent_values(layer: Layer, config: Metadata, hidden: int) -> dict[str, int]:
    if layer.state is None:
        return {}
    if layer.state.kind == "conv":
        return {"recurrent": 4 * hidden * hidden}
    if layer.state.kind == "linear":
        return {} if layer.attention else {"recurrent": 5 * hidden * hidden}
    if layer.state.kind == "mamba":
        kernel, inner = config.number("conv_kernel", "mamba_d_conv"), mamba_width(config)
    else:
        own = config.section("linear_attn_config") or config
        kernel = own.number("linear_conv_kernel_dim", "short_conv_kernel_size")
        inner = layer.state.ssm_values // own.number("linear_key_head_dim", "linear_head_dim", "head_dim")
    inputs = layer.state.conv_values // max(1, kernel - 1)
    # All heads read Mamba's B and C if it has only one group of them.
    copied = inputs - inner if config.optional("n_groups", "mamba_n_groups", "mamba_ngroups") == 1 else 0
    return {"recurrent": hidden * (inputs - copied + 2 * inner), "copied": hidden * copied}


def _feed_forward_values(
    index: int, kind: Kind, config: Metadata, hidden: int, family: Family
) -> dict[str, int]:
    experts, width, _ = expert_counts(config)
    dense = config.optional(*DENSE_WIDTH_KEYS) or 4 * hidden
    if widths := config.per_layer("intermediate_size", index + 1):
        dense = Metadata(width=widths[index]).number("width")
    if config.get("block_auto_adjust_ff_dim"):
        dense = 2 * (config.optional("block_ff_dim") or dense) // 3
    shared = config.optional(*_SHARED_WIDTH_KEYS)
    shared_experts = (
        1
        if Quirk.ONE_SHARED_EXPERT in family.quirks
        else config.optional("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    )
    shared = shared or width * (shared_experts or 0)
    matrices = 2 if Quirk.UNGATED_FFN in family.quirks else 3
    if family.cache in (Cache.MAMBA_ATTENTION_OR_FFN, Cache.MAMBA_ALONE):
        is_routed, is_dense = kind is Kind.EXPERTS, kind is Kind.DENSE
    else:
        step = config.optional("interleave_moe_layer_step", "decoder_sparse_step", "expert_layer_period") or 1
        first = config.optional("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index") or 0
        first = config.items_of("mlp_layer_types").count("dense") or first
        is_listed = (config.items_of("moe_layer_freq")[index:] or [1])[0]
        is_routed = bool(experts and is_listed) and index >= first and (index + 1) % step == 0
        is_dense = not is_routed or Quirk.DENSE_BESIDE_EXPERTS in family.quirks
    expert_input = config.optional("moe_latent_size", "routed_expert_hidden_size") or hidden
    return {
        "dense": matrices * hidden * dense * is_dense,
        "experts": matrices * expert_input * width * experts * is_routed,
        "shared": matrices * hidden * shared * is_routed,
        # The router, and the way to and from experts that work in a narrower space.
        "copied": hidden * (experts + 2 * expert_input * (expert_input != hidden)) * is_routed,
    }


def encoder_values(outer: Metadata) -> int:
    vision = outer.section("vision_config")
    depth = vision.optional("depth", "num_hidden_layers", "vt_num_hidden_layers") or 0
    hidden = vision.optional("vt_hidden_size", "embed_dim", "hidden_size") or 0
    width = vision.optional("vt_intermediate_size", "intermediate_size") or 4 * hidden
    # Qwen's towers end in a feed-forward over each square of patches.
    merged = hidden * (vision.optional("spatial_merge_size") or 0) ** 2
    mergers, output = 1 + len(vision.items_of("deepstack_visual_indexes")), vision.optional("out_hidden_size")
    is_gated = vision.get("hidden_act") == "silu" or vision.get("model_type") in _GATED_TOWERS
    layers = depth * hidden * (4 * hidden + (3 if is_gated else 2) * width)
    return layers + (mergers * merged * (merged + output) if output else 0)
