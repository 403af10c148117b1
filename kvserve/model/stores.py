"""The models that Ollama, LM Studio and the Hugging Face cache hold. Nothing here writes."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvserve.core.errors import ModelError
from kvserve.core.names import did_you_mean
from kvserve.model.files import gguf_models
from kvserve.model.loading import USUAL_LOADING
from kvserve.profile.values import OLLAMA

# After the user's own: those of the Linux service, of distributions' packages, and of the snap.
_OLLAMA_FOLDERS = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
_LM_STUDIO_HOMES = ("~/.lmstudio", "~/.cache/lm-studio")
_WEIGHTS_LAYER = "application/vnd.ollama.image.model"
_DAMAGED = (OSError, ValueError, LookupError, TypeError, RecursionError)


class Stored(NamedTuple):
    store: str
    model: str
    """As a profile or a command names it."""


def stored_models() -> list[Stored]:
    return [
        *(Stored("ollama", OLLAMA + name) for name in _ollama_models()),
        *(Stored("lm-studio", str(path)) for path in dict.fromkeys(_lm_studio_models())),
        *(Stored("huggingface", name) for name in _hub_models()),
    ]


def ollama_weights(text: str) -> Path:
    """The GGUF of `ollama:NAME[:TAG]`. As in Ollama, case does not matter."""
    name = text.removeprefix(OLLAMA).lower().removeprefix("library/")
    models = {each.lower(): blob for each, blob in _ollama_models().items()}
    name = name if ":" in name else f"{name}:latest"
    if blob := models.get(name):
        return blob
    raise ModelError(
        f"Ollama's store has no {name}{did_you_mean(name, models)}; `kvserve models` lists what it has. "
        "Pull it with Ollama, or name the store's folder in OLLAMA_MODELS."
    )


def _ollama_models() -> dict[str, Path]:
    """Manifests lie at HOST/NAMESPACE/MODEL/TAG. Cloud models have no weights."""
    chosen, models = os.environ.get("OLLAMA_MODELS"), dict[str, Path]()
    for folder in map(_expanded, [chosen] if chosen else _OLLAMA_FOLDERS):
        for manifest in _matches(folder, "manifests/*/*/*/*"):
            host, namespace, model, tag = manifest.parts[-4:]
            name = f"{namespace}/{model}:{tag}"
            name = name.removeprefix("library/") if "ollama" in host else f"{host}/{name}"
            with suppress(*_DAMAGED):
                for layer in json.loads(manifest.read_bytes())["layers"]:
                    if layer["mediaType"] == _WEIGHTS_LAYER and re.fullmatch(
                        r"sha256[:-]\w+", layer["digest"]
                    ):
                        models.setdefault(name, folder / "blobs" / layer["digest"].replace(":", "-"))
    return models


def _lm_studio_models() -> Iterator[Path]:
    for home in map(_expanded, _LM_STUDIO_HOMES):
        folders = [home / "models"]
        with suppress(*_DAMAGED):
            folders.append(_expanded(json.loads((home / "settings.json").read_bytes())["downloadsFolder"]))
        for folder in folders:
            yield from (folder / name for name in _gguf_models_in(folder))


def _hub_models() -> Iterator[str]:
    for folder in _matches(USUAL_LOADING.cache, "models--*"):
        repo = folder.name.removeprefix("models--").replace("--", "/", 1)
        if snapshot := USUAL_LOADING.snapshot(repo, "main"):
            yield from (f"{repo}:{name}" for name in _gguf_models_in(snapshot))
            if _matches(snapshot, "config.json") and _matches(snapshot, "*.safetensors"):
                yield repo


def _gguf_models_in(folder: Path) -> list[str]:
    return gguf_models([path.relative_to(folder).as_posix() for path in _matches(folder, "**/*.gguf")])


def _matches(folder: Path, pattern: str) -> list[Path]:
    with suppress(OSError):
        return sorted(folder.glob(pattern))
    return []


def _expanded(text: str) -> Path:
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises with no home)
