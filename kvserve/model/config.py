"""A model's description from its config.json."""

from dataclasses import replace
from typing import Any

from kvserve.model.config_layers import layers_of
from kvserve.model.config_states import DTYPES
from kvserve.model.config_weights import DENSE_WIDTH_KEYS, estimate_weights, expert_counts
from kvserve.model.description import Model, NotUnderstood, Weights
from kvserve.model.families import BY_CONFIG, UNKNOWN, Family, has_quirk
from kvserve.model.metadata import Metadata
from kvserve.model.quirks import Quirk

_LIMIT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_DRAFT_LAYER_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")


def describe_config(
    config: dict[str, Any], quant_config: dict[str, Any] | None = None, weight_bytes: int | None = None
) -> Model:
    """`quant_config` is hf_quant_config.json, where ModelOpt checkpoints keep their scheme."""
    outer = Metadata(config)
    text = outer.section("thinker_config") or outer
    text = text.section("text_config", "llm_config", "language_config") or text
    name = _family_name(text, outer)
    family = BY_CONFIG.get(name, UNKNOWN)
    text = Metadata({**family.defaults, **text})
    scheme = outer.section("quantization_config") or text.section("quantization_config")
    beside = Metadata(quant_config or {})
    modelopt = beside.section("quantization")
    # That file names the method only if config.json has no scheme.
    producer = None if scheme else beside.section("producer").text("name")
    experts, expert_width, active = expert_counts(text)
    dense_width = text.optional(*DENSE_WIDTH_KEYS) or 0
    tied = text.get("tie_word_embeddings", outer.get("tie_word_embeddings"))
    max_context, unscaled_context = _context_limits(text, family)
    model = Model(
        family=name or None,
        architecture=_architecture(outer),
        has_own_code=any(key.startswith("AutoModel") for key in outer.section("auto_map")),
        max_context=max_context,
        unscaled_context=unscaled_context,
        dtype=DTYPES.get(
            text.text("dtype", "torch_dtype") or outer.text("dtype", "torch_dtype") or "", "bf16"
        ),
        hidden_size=text.optional("hidden_size", "n_embd", "n_embed"),
        ffn_size=max(dense_width, expert_width * active) or None,
        vocab_size=text.optional("vocab_size", "padded_vocab_size") or outer.optional("vocab_size"),
        tied_embeddings=has_quirk(name, Quirk.TIED_EMBEDDINGS) if tied is None else bool(tied),
        experts=experts,
        multimodal=bool(outer.section("vision_config") or outer.section("audio_config")),
        weights=Weights(weight_bytes) if weight_bytes else None,
        quantization=scheme.text("quant_method") or ("modelopt" if producer == "modelopt" else None),
        weight_type=_weight_type(scheme) or _weight_type(modelopt),
        weight_block=Metadata(side=next(iter(scheme.items_of("weight_block_size")), 1)).optional("side") or 1,
        checkpoint_kv=_declared_cache(scheme) or _declared_cache(modelopt),
        scheme_omits_kv=bool(scheme) and not _declared_cache(scheme),
        config=text,
        vision_config=outer.section("vision_config"),
    )
    try:
        model = replace(model, layers=layers_of(text, name))
    except NotUnderstood as reason:
        return replace(model, unknown_reason=str(reason))
    try:
        estimate, parts = estimate_weights(model, outer, Metadata(scheme | modelopt))
    except NotUnderstood:
        return model
    # The files may hold draft layers, which an engine loads only for speculative decoding.
    is_larger = weight_bytes and 0.94 < estimate.total_bytes / weight_bytes < 0.99
    is_estimated = not weight_bytes or (is_larger and text.optional(*_DRAFT_LAYER_KEYS))
    return replace(model, weights=estimate if is_estimated else model.weights, parts=parts)


def _architecture(config: Metadata) -> str | None:
    return next((name for name in config.items_of("architectures") if isinstance(name, str)), None)


def _family_name(text: Metadata, outer: Metadata) -> str:
    """A class that has a row counts first, since two kinds of model may share a type."""
    if known := [name for name in map(_architecture, (text, outer)) if name and name in BY_CONFIG]:
        return known[0]
    return (text.text("model_type") or outer.text("model_type") or "").removesuffix("_text")


def _context_limits(config: Metadata, family: Family) -> tuple[int | None, int | None]:
    limit = config.optional(*_LIMIT_KEYS)
    rope = config.section("rope_scaling", "rope_parameters")
    method, factor = rope.text("rope_type", "type"), rope.get("factor")
    if not limit or not isinstance(factor, int | float) or not 1 < factor < 2**20:
        return limit, None
    original = rope.optional("original_max_position_embeddings")
    if method == "yarn":
        return max(limit, int((original or limit) * factor)), original or limit
    is_scaled_already = original or Quirk.LIMIT_INCLUDES_ROPE_SCALING in family.quirks
    if method in ("linear", "dynamic") and not is_scaled_already:
        return int(limit * factor), limit
    return limit, original


def _weight_type(scheme: Metadata) -> str | None:
    method, algorithm = scheme.text("quant_method") or "", (scheme.text("quant_algo") or "").lower()
    groups = scheme.section("config_groups")
    formats = [groups.section(name).section("weights") for name in groups]
    if narrowest := min(formats, key=lambda weights: weights.optional("num_bits") or 16, default=None):
        bits = narrowest.optional("num_bits")
        if bits and narrowest.get("type") != "float":
            return f"int{bits}"
        if bits == 4:
            return "mxfp4" if narrowest.optional("group_size") == 32 else "nvfp4"
        return "fp8" if bits == 8 else None
    if algorithm:
        return (
            "nvfp4" if "fp4" in algorithm or "mixed" in algorithm else "fp8" if "fp8" in algorithm else "int4"
        )
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        return method.removeprefix("fbgemm_")
    bits = scheme.optional("bits") or (4 if scheme.get("load_in_4bit") else scheme.get("load_in_8bit") and 8)
    return f"int{bits}" if bits else None


def _declared_cache(scheme: Metadata) -> str | None:
    named = (scheme.text("kv_cache_scheme", "kv_cache_quant_algo") or "").lower()
    bits = scheme.section("kv_cache_scheme").optional("num_bits")
    return "nvfp4" if "fp4" in named or bits == 4 else "fp8_e4m3" if "fp8" in named or bits == 8 else None
