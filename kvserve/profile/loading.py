"""Read a profile: `extends`, the file, its `backends` sections, then `--set`."""

import os
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvserve.core.engines import parse_backend
from kvserve.core.errors import ProfileError, UsageError
from kvserve.core.findings import Changes
from kvserve.core.names import did_you_mean
from kvserve.core.secrets import secrets_of
from kvserve.core.storage import working_folder
from kvserve.core.textfile import plain_spaces, read_text
from kvserve.core.units import MIB
from kvserve.profile import problems
from kvserve.profile.layers import Layer, Tree, holds_gguf, looks_like_model, split_layers, stack
from kvserve.profile.schema import ENGINE_KEYS, FORMAT_VERSION, Options, Shape
from kvserve.profile.sections import read_section
from kvserve.profile.yamltext import Document, parse_yaml

MAX_FILE_BYTES = MIB
MAX_EXTENDS = 16

_CODE_FENCE = re.compile(r"(?m)^```\w* *$")  # comes along when a profile is copied from a page


@dataclass(frozen=True)
class Profile:
    """A loaded, valid profile. It never changes; `with_changes` gives a new one."""

    _default_name: str
    _layers: tuple[Layer, ...]
    path: Path | None = None

    def __repr__(self) -> str:
        return f"<Profile {self.name}>"

    @property
    def name(self) -> str:
        return self.options().name or self._default_name

    @property
    def written_for(self) -> str:
        """The backend that is named first, before any change."""
        named = (layer.tree["backend"] for layer in self._layers if layer.tree.get("backend"))
        with suppress(ValueError):
            return parse_backend(next(named, "auto"))
        return "auto"

    @property
    def secrets(self) -> set[str]:
        """Those that it spells out for any engine, also where a later change replaced them."""
        return secrets_of(
            [{key: layer.tree.get(key) for key in ENGINE_KEYS} for layer in self._layers if layer.backend]
        )

    def options(self, backend: str | None = None) -> Options:
        """The settings for one engine, or those that all engines share."""
        layer = self._stacked(backend)
        _refuse_newer_format(layer)
        faults: list[str] = []
        options = read_section(Options, layer.tree, lambda *at: faults.append(problems.describe(layer, *at)))
        if faults or not options:
            raise ProfileError("\n".join(faults))
        if not (options.model.hf or options.model.gguf):
            raise ProfileError(problems.at(layer, ("model",), "names no weights; add hf or gguf under it"))
        if options.model.shape and (fault := _fault_in(options.model.shape)):
            raise ProfileError(problems.at(layer, ("model", "shape"), fault))
        return options

    def with_changes(self, changes: Changes) -> "Profile":
        """Apply dotted keys and values, such as a finding's `set`."""
        added = [layer for key, value in changes.items() for layer in _change(key, value, f"--set {key}")]
        return replace(self, _layers=(*self._layers, *added))._validated()

    def as_tree(self, backend: str) -> Tree:
        """What this engine gets, as plain data: only the keys that are set, engine keys included."""
        return self._stacked(backend).tree

    def fault(self, key: str, message: str, backend: str | None = None) -> ProfileError:
        """For a value that only the code that uses it can judge."""
        return ProfileError(problems.at(self._stacked(backend), (key,), message))

    def _stacked(self, backend: str | None) -> Layer:
        layers = [layer for layer in self._layers if layer.backend in (None, backend)]
        cleared = max((at for at, layer in enumerate(layers) if layer.clears), default=0)
        return stack(layer for at, layer in enumerate(layers) if layer.backend is None or at >= cleared)

    def _validated(self) -> "Profile":
        for backend in dict.fromkeys(layer.backend for layer in self._layers):
            self.options(backend)
        return self


def load_profile(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Changes | None = None
) -> Profile:
    """Load a file, a shipped profile's name, standard input (`-`), or a mapping with a file's keys."""
    path = None
    if isinstance(source, Mapping):
        layers = _with_ancestors(Document("profile", dict(source)), working_folder(), (), numbered=False)
    elif source == "-":
        layers = _with_ancestors(_read("-"), working_folder(), ())
    else:
        path = _locate(os.fspath(source), Path(), "")
        layers = _with_ancestors(_read(path), path.absolute().parent, (path,))
    name = as_name(path.stem if path else "")
    ordered = tuple(sorted(layers, key=lambda layer: layer.backend is not None))
    return Profile(name, ordered, path and path.absolute()).with_changes(overrides or {})


def as_name(text: str) -> str:
    """A server's name, from that of a file or a model."""
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[:100] or "default"


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """`--set` arguments as changes. A value is text, unless it is a [list], a {mapping} or null."""
    changes: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in plain_spaces(assignment).partition("="))
        if not (key and equals):
            # What follows a space may be a secret.
            shown = re.sub(r"(?s)(?<=\S)\s.*", " ...", assignment)
            raise UsageError(f"--set {shown}: write KEY=VALUE, as in --set context=8k")
        changes.pop(key, None)
        structured = text.startswith(("[", "{", '"', "'")) or text in ("", "null")
        changes[key] = parse_yaml(text, f"--set {key}").data if structured else text
    return changes


def check_option(key: str, value: str) -> None:
    """Refuse a bad value of a key that has an option of its own, under that option's name."""
    layers = (*_change("model", "any/model", ""), *_change(key, value, f"--{key}"))
    Profile("", layers).options()


def shipped_profiles() -> dict[str, Path]:
    here = Path(__file__).parent
    folder = here / "shipped" if (here / "shipped").is_dir() else here.parent.parent / "profiles"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def names_profile(text: str) -> bool:
    """For a command that takes a model too."""
    is_file = _is_profile_file(Path(os.path.expanduser(text)))  # noqa: PTH111 (never raises)
    is_shipped = _shipped_name(text) in shipped_profiles()
    return is_file or is_shipped or text == "-" or text.lower().endswith((".yaml", ".yml"))


def _is_profile_file(path: Path) -> bool:
    is_file = os.path.exists(path) and not path.is_dir()  # noqa: PTH110 (Path.exists raises on a long name)
    return is_file and path.suffix.lower() != ".gguf" and not holds_gguf(path)


def _shipped_name(text: str) -> str:
    return text.removeprefix("./").removeprefix("profiles/").removesuffix(".yaml")


def _locate(text: str, folder: Path, where: str) -> Path:
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path.expanduser raises on an unknown ~user)
    if _is_profile_file(path):
        return path
    shipped, name = shipped_profiles(), _shipped_name(text)
    if name in shipped:
        return shipped[name]
    if not where and looks_like_model(text, folder):
        raise ProfileError(
            f"{text} looks like a model, and a profile is needed here; "
            f"write one with: kvserve init {shlex.quote(text)} -o my.yaml"
        )
    raise ProfileError(
        f"{where}no profile at {path}{did_you_mean(name, shipped)}; "
        f"name a YAML file, or one of the shipped profiles: {', '.join(shipped)}"
    )


def _read(source: str | Path) -> Document:
    try:
        text = read_text(source, MAX_FILE_BYTES)
    except UsageError as error:
        raise ProfileError(str(error)) from error
    text = _CODE_FENCE.sub("", plain_spaces(text))
    document = parse_yaml(text, "<stdin>" if source == "-" else str(source))
    if not isinstance(document.data, dict):
        raise ProfileError(
            f"{document.source}:{document.lines.get((), 1)}: expected keys and values; "
            "the shortest profile is one line, such as model: Qwen/Qwen3-8B"
        )
    return document


def _with_ancestors(
    document: Document, folder: Path, chain: tuple[Path, ...], *, numbered: bool = True
) -> list[Layer]:
    layers = split_layers(document, folder, numbered=numbered)
    parent = layers[0].tree.pop("extends", None)
    if parent is None:
        return layers
    where = f"{layers[0].places['extends',]}: extends: "
    if not isinstance(parent, str):
        raise ProfileError(f"{where}name one file")
    path = _locate(parent, folder, where)
    if any(path.samefile(earlier) for earlier in chain):
        cycle = " -> ".join(link.name for link in (*chain, path))
        raise ProfileError(f"{where}the files extend each other ({cycle}); remove one link")
    if len(chain) > MAX_EXTENDS:
        raise ProfileError(f"{where}more than {MAX_EXTENDS} files deep; merge some of them")
    ancestors = _with_ancestors(_read(path), path.absolute().parent, (*chain, path))
    # Two servers must not come to share a name through their base.
    for ancestor in ancestors:
        ancestor.tree.pop("name", None)
    return ancestors + layers


def _change(key: str, value: object, source: str) -> list[Layer]:
    for part in reversed(key.split(".")):
        value = {part: value}
    layers = split_layers(Document(source, value), working_folder(), numbered=False)
    if "extends" in layers[0].tree:
        raise ProfileError(f"{source}: extends can only be written in a file")
    # A missing key is the file's fault, not that of the last --set.
    return [replace(layer, places={at: source for at in layer.places if at}) for layer in layers]


def _refuse_newer_format(layer: Layer) -> None:
    version = str(layer.tree.get("version", FORMAT_VERSION)).strip()
    if version.isdecimal() and version.lstrip("0") != str(FORMAT_VERSION):
        advice = f"this kvserve reads format {FORMAT_VERSION}; write that, or upgrade kvserve"
        raise ProfileError(problems.at(layer, ("version",), advice))


def _fault_in(shape: Shape) -> str | None:
    if not shape.attention_heads or not (shape.head_dim or shape.kv_lora_rank):
        return "add attention_heads and head_dim (for MLA, kv_lora_rank)"
    if any(number >= shape.layers for group in shape.groups for number in group.layers):
        return f"a group names a layer that does not exist; they count from 0 to {shape.layers - 1}"
    return None
