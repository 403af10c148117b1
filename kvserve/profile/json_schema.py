"""The JSON Schema of a profile file, for editors."""

from typing import Any

from kvserve.core.engines import BACKENDS
from kvserve.profile.schema import ENGINE_KEYS, Options


def profile_json_schema() -> dict[str, Any]:
    generated = Options.model_json_schema()
    definitions, keys = generated["$defs"], generated["properties"]
    for section in definitions.values():
        # A key may come from `extends`, so no single file has to hold it.
        section.pop("required", None)
    draft = definitions["Speculation"]["properties"]
    for section, key in ((keys, "model"), (keys, "restart"), (keys, "speculation"), (draft, "model")):
        section[key] = {
            "anyOf": [{"type": "string"}, section[key]],
            "description": section[key]["description"],
        }
    per_engine = {key: value for key, value in keys.items() if key not in ("version", "backend")}
    definitions["Backend"] = _closed(per_engine)
    shared = {key: value for key, value in keys.items() if key not in ENGINE_KEYS}
    shared["extends"] = {"type": "string", "description": "A profile whose settings this one starts from."}
    shared["backends"] = _closed({name: {"$ref": "#/$defs/Backend"} for name in BACKENDS}) | {
        "description": "Per engine: overrides of any key, and command, attention_backend, args and env."
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "kvserve profile",
        **_closed(shared),
        "$defs": definitions,
    }


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}
