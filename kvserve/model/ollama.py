"""The GGUFs that only Ollama loads, because its llama.cpp repairs them first (llama/compat in its source)."""

from collections.abc import Iterable

from kvserve.model.metadata import Metadata

_OWN_ARCHITECTURES = ("gptoss", "deepseekocr", "mllama", "qwen25vl")
_EXTRA_TENSORS = {
    "v": "an image encoder",
    "mm": "a projector",
    "a": "an audio encoder",
    "mtp": "draft layers",
}
_ROPE_SECTIONS = 4


def needed_repair(family: str | None, keys: Metadata, tensors: Iterable[str]) -> str | None:
    """What stock llama.cpp stops on. It refuses a file in which any tensor is left unused."""
    if family in _OWN_ARCHITECTURES:
        return f"its architecture has Ollama's own name, {family}"
    groups = {name.partition(".")[0] for name in tensors}
    if "blk" in groups and (
        extra := next((what for name, what in _EXTRA_TENSORS.items() if name in groups), None)
    ):
        return f"it holds {extra} in the model's own file"
    if isinstance(sections := keys.get("rope.dimension_sections"), list) and len(sections) < _ROPE_SECTIONS:
        return f"it lists {len(sections)} RoPE sections, where llama.cpp reads {_ROPE_SECTIONS}"
    if "rope.local.freq_base" in keys and "attention.layer_norm_rms_epsilon" not in keys:
        return "it lacks the key attention.layer_norm_rms_epsilon"
    return None
