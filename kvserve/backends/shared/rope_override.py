"""RoPE scaling as a JSON override of a checkpoint's config.json: written, and read back."""

import json

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.backends.contract.records import Decision

_LIMIT, _ORIGINAL_LIMIT = "max_position_embeddings", "original_max_position_embeddings"
_ROPE_CONSTANTS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def write_override(decision: Decision, *, states_limit: bool = False) -> str | None:
    """The override replaces the config's whole RoPE section, so what else it held is repeated.

    `states_limit` is for an engine that takes the limit of a YaRN model from max_position_embeddings alone.
    """
    request, scaling = decision.request, decision.options.model.rope_scaling
    config, override = request.model.config, dict[str, object]()
    if scaling:
        key = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
        earlier = config.get(key)
        rope = {name: config[name] for name in _ROPE_CONSTANTS if name in config}
        if isinstance(earlier, dict):
            is_same = earlier.get("rope_type", earlier.get("type")) == scaling.type
            rope |= {
                name: earlier[name]
                for name in earlier
                if name != "type" and (is_same or name in _ROPE_CONSTANTS)
            }
        rope |= {"rope_type": scaling.type, "factor": scaling.factor}
        if scaling.type == "yarn" and request.unscaled_context:
            rope[_ORIGINAL_LIMIT] = request.unscaled_context
        override[key] = rope
    if limit := _limit_to_state(decision, states_limit):
        override[_LIMIT] = limit
    if not override:
        return None
    # Older multimodal configs keep the text model's keys at the top, beside the encoder's section.
    is_nested = "vision_config" not in config and "audio_config" not in config
    return json.dumps(
        {"text_config": override} if request.model.multimodal and is_nested else override, sort_keys=True
    )


def _limit_to_state(decision: Decision, states_limit: bool) -> int | None:
    request, scaling = decision.request, decision.options.model.rope_scaling
    if scaling:
        return request.context_limit if states_limit and scaling.type == "yarn" else None
    # The checkpoint's own YaRN may reach further than its max_position_embeddings says.
    config = request.model.config
    rope, stated = config.get("rope_scaling") or config.get("rope_parameters"), config.get(_LIMIT)
    is_yarn = isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) == "yarn"
    is_beyond = isinstance(stated, int) and stated < decision.settings.context
    return request.context_limit if states_limit and is_yarn and is_beyond else None


def read_override(flag: PassedFlag) -> dict[str, object] | None:
    """None where the override holds more than a RoPE scaling that the profile can express.

    The model's constants and its limit may stand beside the scaling: they are written again from its config.
    """
    try:
        override = json.loads(flag.value)
    except (ValueError, RecursionError):
        raise ValueError("it takes a JSON object") from None
    if isinstance(override, dict) and set(override) == {"text_config"}:
        override = override["text_config"]
    if not isinstance(override, dict) or set(override) - {_LIMIT} not in (
        {"rope_scaling"},
        {"rope_parameters"},
    ):
        return None
    rope = override.get("rope_scaling", override.get("rope_parameters"))
    if not isinstance(rope, dict) or set(rope) - {
        "rope_type",
        "type",
        "factor",
        _ORIGINAL_LIMIT,
        *_ROPE_CONSTANTS,
    }:
        return None
    method = rope.get("rope_type", rope.get("type"))
    if method not in ("yarn", "linear"):
        return None
    return {"type": method, "factor": rope.get("factor"), "original_context": rope.get(_ORIGINAL_LIMIT)}
