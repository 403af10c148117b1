"""The JSON Schema of a profile file, for editors."""

from typing import Any

from kvserve.core.engines import BACKENDS
from kvserve.profile.schema import ENGINE_KEYS, Options
from kvserve.profile.sections import REQUIRED, Section, keys_of
from kvserve.profile.values import Kind


def profile_json_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    keys = _properties(Options, definitions)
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


def _properties(section: type[Section], definitions: dict[str, Any]) -> dict[str, Any]:
    """No key is required, since each may come from `extends`."""
    properties = {}
    for name, key in keys_of(section).items():
        if isinstance(key.kind, Kind):
            schema = key.kind.json_schema | ({} if key.default is REQUIRED else {"default": key.default})
        else:
            definitions[key.kind.__name__] = _closed(_properties(key.kind, definitions))
            schema = {"$ref": f"#/$defs/{key.kind.__name__}"}
            if key.is_list:
                schema = {"type": "array", "items": schema}
            elif key.default is None:
                schema = {"anyOf": [schema, {"type": "null"}]}
        properties[name] = schema | {"description": key.description}
    return properties


def _closed(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "additionalProperties": False}
