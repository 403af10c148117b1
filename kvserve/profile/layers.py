"""One source of settings (a file, a `backends` section, a `--set`), and how sources stack."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvserve.core.engines import BACKENDS, parse_backend
from kvserve.core.errors import ProfileError
from kvserve.core.records import record
from kvserve.profile.schema import ENGINE_KEYS
from kvserve.profile.values import HUB_GGUF, OLLAMA, looks_like_gguf
from kvserve.profile.yamltext import Document, KeyPath

Tree = dict[str, Any]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class _Replacement(Tree):
    """A mapping that was written as one string, so it replaces where a mapping would merge."""


@record
class Layer:
    tree: Tree
    places: dict[KeyPath, str]
    """Where each key was written, for error messages."""
    backend: str | None = None
    """The one engine that this layer is for."""
    clears: bool = False
    """The section is null, which unsets the earlier ones for its engine."""


def split_layers(document: Document, folder: Path, *, numbered: bool = True) -> list[Layer]:
    """The document's own settings, then one layer for each of its `backends` sections."""
    places: dict[KeyPath, str] = {}

    def place(path: KeyPath) -> str:
        while path and path not in document.lines:
            path = path[:-1]
        return f"{document.source}:{document.lines.get(path, 1)}" if numbered else document.source

    def canonical(value: Any, written: KeyPath, path: KeyPath) -> Any:
        places[path] = place(written)
        if isinstance(value, list | tuple):
            return [canonical(item, (*written, at), (*path, at)) for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return os.fspath(value) if isinstance(value, os.PathLike) else value
        tree: Tree = {}
        for key, item in value.items():
            name = _canonical_key(str(key), path, place((*written, key)))
            if name in tree:
                raise ProfileError(f"{place((*written, key))}: {name} is set twice; keep one of the two")
            tree[name] = canonical(item, (*written, key), (*path, name))
        return tree

    tree = canonical(document.data, (), ())
    sections = tree.pop("backends", {})
    sections = dict.fromkeys(BACKENDS) if sections is None else sections or {}
    for key in ENGINE_KEYS:
        if key in tree:
            raise ProfileError(f"{places[key,]}: {key} belongs to one engine; write backends.ENGINE.{key}")
    if not isinstance(sections, dict):
        raise ProfileError(f"{places['backends',]}: backends: write a section per engine, as in vllm: {{}}")
    layers = [Layer(_anchored(tree, folder), places)]
    for name, section in sections.items():
        inside = {path[2:]: where for path, where in places.items() if path[:2] == ("backends", name)}
        if not isinstance(section, dict | None):
            raise ProfileError(f"{inside[()]}: backends.{name}: write keys under it, such as args: []")
        for key in ("backend", "backends", "extends", "target", "version"):
            if key in (section or {}):
                raise ProfileError(f"{inside[key,]}: {key} cannot differ by engine; move it to the top level")
        layers.append(Layer(_anchored(section or {}, folder), inside, name, clears=section is None))
    return layers


def _canonical_key(key: str, parent: KeyPath, where: str) -> str:
    if parent == ("backends",):
        try:
            name = parse_backend(key)
        except ValueError as error:
            raise ProfileError(f"{where}: backends: {error}") from None
        if name == "auto":
            raise ProfileError(f"{where}: backends.auto: settings for every engine go at the top level")
        return name
    if parent[-1:] in (("env",), ("adapters",)):
        return key
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _anchored(tree: Tree, folder: Path) -> Tree:
    """Expand the one-string forms, and make paths absolute while their folder is still known."""
    for key, field in (("restart", "policy"), ("speculation", "method")):
        if isinstance(tree.get(key), str | bool):
            tree[key] = {field: tree[key]}
    _anchor_model(tree, folder)
    if isinstance(speculation := tree.get("speculation"), dict):
        _anchor_model(speculation, folder)
    cache = tree.get("kv_cache")
    scales = cache.get("scales") if isinstance(cache, dict) else None
    if isinstance(scales, str) and scales.strip().lower() not in ("", "checkpoint", "calculate"):
        tree["kv_cache"]["scales"] = _absolute(scales.strip(), folder)
    command = tree.get("command")
    if isinstance(command, str) and command and _exists(Path(_absolute(command, folder))):
        command = tree["command"] = [command]
    if isinstance(command, list) and command and isinstance(command[0], str) and "/" in command[0]:
        command[0] = _absolute(command[0], folder)
    return tree


def _anchor_model(section: Tree, folder: Path) -> None:
    if isinstance(model := section.get("model"), str):
        section["model"] = _Replacement({"gguf" if _names_gguf(model.strip(), folder) else "hf": model})
    if not isinstance(model := section.get("model"), dict):
        return
    for key, hub_form in (("hf", _HUB_ID), ("gguf", HUB_GGUF)):
        if key in model:
            model[key] = _located(model[key], hub_form, folder)
    if isinstance(vision := model.get("vision"), str) and re.search(r"[./]", vision):
        model["vision"] = _located(vision, HUB_GGUF, folder)
    if isinstance(adapters := model.get("adapters"), dict):
        model["adapters"] = {name: _located(place, HUB_GGUF, folder) for name, place in adapters.items()}


def _located(value: object, hub_form: re.Pattern[str], folder: Path) -> object:
    """A hub id, or else a whole path."""
    if not isinstance(value, str) or not value.strip():
        return value
    text = re.sub(r"^(https://)?(huggingface\.co|hf\.co)/(.+?)(/tree/main)?/?$", r"\3", value.strip())
    if text.startswith(OLLAMA):
        return text
    is_file = text.lower().endswith(".gguf") and ":" not in text
    on_hub = hub_form.fullmatch(text) and not is_file and not _exists(folder / text)
    return text if on_hub else _absolute(text, folder)


def looks_like_model(text: str, folder: Path) -> bool:
    if text.lower().endswith((".yaml", ".yml", ".json")):
        return False
    is_hub_id = HUB_GGUF.fullmatch(text) and not _exists(folder / text.partition("/")[0])
    is_checkpoint = any(
        _exists(Path(_absolute(text, folder), name)) for name in ("config.json", "params.json")
    )
    return bool(is_hub_id) or is_checkpoint or _names_gguf(text, folder)


def _names_gguf(text: str, folder: Path) -> bool:
    if text.startswith(OLLAMA) or text.lower().endswith(".gguf"):
        return True
    path = Path(_absolute(text, folder))
    return holds_gguf(path) if _exists(path) else looks_like_gguf(text)


def holds_gguf(path: Path) -> bool:
    """A file by its first bytes, and a folder by having no other weights."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            suffixes = {entry.suffix.lower() for entry in path.iterdir()}
            return ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    return False


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)


def _absolute(text: str, folder: Path) -> str:
    if "\0" in text:
        return text
    return os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111 (raises on an unknown ~user)


def stack(layers: Iterable[Layer]) -> Layer:
    """Mappings merge, everything else replaces, and null unsets."""
    tree: Tree = {}
    places: dict[KeyPath, str] = {}
    for layer in layers:
        cache, earlier = layer.tree.get("kv_cache"), tree.get("kv_cache")
        if isinstance(cache, dict) and cache.get("precision") is not None and isinstance(earlier, dict):
            tree["kv_cache"] = {key: value for key, value in earlier.items() if key not in ("k", "v")}
        tree = _merge(tree, layer.tree)
        places |= layer.places
    return Layer(tree, places)


def _merge(base: Tree, change: Tree) -> Tree:
    merged = dict(base)
    for key, value in change.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, dict):
            keeps = isinstance(merged.get(key), dict) and not isinstance(value, _Replacement)
            merged[key] = _merge(merged[key] if keeps else {}, value)
        else:
            merged[key] = value
    return merged
