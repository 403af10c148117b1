"""Mistral's params.json in the words of config.json, as vLLM and SGLang read it."""

from collections.abc import Collection
from typing import Any

from kvserve.core.errors import ModelError
from kvserve.model.files import ReadJson
from kvserve.model.metadata import Metadata

_NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
    "expert_hidden_dim": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
}
_USUAL_CONTEXT = 128_000


def read_config(names: Collection[str], read: ReadJson, where: str) -> dict[str, Any]:
    if "config.json" in names:
        return read("config.json")
    if "adapter_config.json" in names:
        return read("adapter_config.json")
    if "params.json" in names and any(name.endswith(".safetensors") for name in names):
        return _from_params(Metadata(read("params.json")))
    if "params.json" in names:
        advice = "name a copy of the model in the Transformers format, or one with safetensors files"
    elif any(name.lower().endswith(".gguf") for name in names):
        advice = "it holds GGUF files, so name it as model.gguf"
    else:
        advice = "name the folder or repository that holds the model's config.json"
    raise ModelError(f"{where} has no config.json; {advice}.")


def _from_params(params: Metadata) -> dict[str, Any]:
    experts, encoders = params.section("moe"), params.section("multimodal")
    config = {_NAMES.get(key, key): value for key, value in (params | experts).items()}
    config.setdefault("max_position_embeddings", params.optional("max_seq_len") or _USUAL_CONTEXT)
    config.setdefault("sliding_window", None)
    config.setdefault("vision_config", encoders.get("vision_encoder_args"))
    config["audio_config"] = encoders.get("whisper_model_args")
    if params.section("quantization").text("qformat_weight") == "fp8_e4m3":
        config["quantization_config"] = {"quant_method": "fp8"}
    if params.get("dsa") or params.get("ragged_attention") or isinstance(config["sliding_window"], list):
        family = "params.json with sparse or mixed attention"
    elif params.get("qk_nope_head_dim"):
        family, config["n_routed_experts"] = "deepseek_v3", experts.get("num_experts")
    else:
        family = "mamba2" if params.get("model_type") == "mamba" else "mixtral" if experts else "mistral"
    return config | {"model_type": family}
