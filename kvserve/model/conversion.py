"""Whether a checkpoint can be converted to GGUF, and what the result will be."""

import json
import re
from dataclasses import replace
from pathlib import Path
from zlib import crc32

from kvserve.core.records import record
from kvserve.core.storage import fingerprint
from kvserve.model.description import Model, Weights
from kvserve.model.metadata import Metadata
from kvserve.model.source import ModelFacts

Q8_BLOCK = 32
_Q8_BYTES_PER_VALUE = 34 / Q8_BLOCK
_CONVERTER_VERSION = 1
_OTHER_INPUTS = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


@record
class Conversion:
    target: Path
    model: Model
    """As llama.cpp will see it."""
    obstacle: str | None


def plan_conversion(facts: ModelFacts, cache: Path) -> Conversion:
    source, model = facts.source, facts.model
    inputs = (Path(source.text, name) for name in (*source.files, *_OTHER_INPUTS))
    files = fingerprint(inputs) if source.is_local else ""
    weights = model.weights and model.weights.total_bytes
    identity = json.dumps([_CONVERTER_VERSION, source.text, source.revision, source.commit, files, weights])
    name = re.sub(r"[^\w.-]+", "-", source.text.rpartition("/")[2])[:80]
    target = cache / "converted" / f"{name}-{crc32(identity.encode()):08x}-Q8_0.gguf"
    converted = replace(model, dtype="f16", weights=_converted_weights(model))
    return Conversion(target, converted, obstacle_to_conversion(model))


def obstacle_to_conversion(model: Model) -> str | None:
    """The tokenizer is judged when it is converted, since only then is it downloaded."""
    config = Metadata(model.config)
    rope = config.section("rope_scaling", "rope_parameters").text("rope_type", "type")
    if model.family not in ("llama", None):
        return f"its architecture is {model.family}, not llama"
    if model.quantization or model.weight_type:
        return "its weights are already quantized"
    if rope not in (None, "default"):
        return f"it uses {rope} RoPE scaling"
    if config.get("attention_bias") or config.get("mlp_bias") or config.get("hidden_act", "silu") != "silu":
        return "it has biases or an activation that plain Llama lacks"
    return None


def _converted_weights(model: Model) -> Weights | None:
    if model.weights is None:
        return None
    values = model.weights.total_bytes / (4 if model.dtype == "f32" else 2)
    embedding = round((model.vocab_size or 0) * (model.hidden_size or 0) * _Q8_BYTES_PER_VALUE)
    error = max(model.weights.error, 0.005)
    return Weights(round(values * _Q8_BYTES_PER_VALUE), error, embedding or None)
