"""Find a model's metadata: its files, the hub, the cache, and last `model.shape`."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from kvserve.core.errors import ModelError
from kvserve.core.storage import recall, remember
from kvserve.model import hub, local
from kvserve.model.description import Model
from kvserve.model.files import gguf_files, weight_files
from kvserve.model.gguf import describe_gguf
from kvserve.model.gguf_header import read_header, shard_headers
from kvserve.model.shape import describe_shape
from kvserve.profile.schema import ModelOptions

_FRESH_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Source:
    """Where the weights are."""

    text: str
    """A path, a hub id, or `repo:quant`."""
    is_gguf: bool
    revision: str = "main"
    files: tuple[str, ...] = ()
    """The weight files, where they are known. A local GGUF's are whole paths."""
    commit: str | None = None
    """What the revision pointed at when the metadata was read."""

    @property
    def is_local(self) -> bool:
        return Path(self.text).is_absolute()

    @property
    def repo(self) -> str:
        return self.text.partition(":")[0]

    @property
    def quant(self) -> str | None:
        return self.text.partition(":")[2] or None


@dataclass(frozen=True)
class ModelFacts:
    source: Source
    model: Model
    from_shape: bool = False
    problem: ModelError | None = None
    """Why the model's own metadata could not be read."""


def source_for(options: ModelOptions, *, prefers_gguf: bool) -> Source:
    is_gguf = bool(options.gguf) and (prefers_gguf or not options.hf)
    return Source((options.gguf if is_gguf else options.hf) or "", is_gguf, options.revision)


def read_model(options: ModelOptions, *, prefers_gguf: bool) -> ModelFacts:
    source = source_for(options, prefers_gguf=prefers_gguf)
    problem = None
    try:
        model, files, commit = (*_read_local(source), None) if source.is_local else _read_hub(source)
        source = replace(source, files=tuple(files), commit=commit)
    except (ModelError, OSError) as error:
        unreadable = f"{source.text} cannot be read ({getattr(error, 'strerror', error)}); check the path."
        problem = error if isinstance(error, ModelError) else ModelError(unreadable)
        model = Model(unknown_reason="its metadata could not be read")
    if model.layers or options.shape is None:
        return ModelFacts(source, model, problem=problem)
    shaped = describe_shape(options.shape)
    known = {key: getattr(model, key) or getattr(shaped, key) for key in ("weights", "max_context")}
    return ModelFacts(source, replace(shaped, **known), from_shape=True, problem=problem)


def _read_local(source: Source) -> tuple[Model, list[str]]:
    path = Path(source.text)
    if not source.is_gguf:
        return local.read_folder(path)
    if path.is_dir():
        path /= gguf_files([entry.name for entry in path.iterdir()], None, str(path))[0]
    return local.read_gguf(path)


def _read_hub(source: Source) -> tuple[Model, list[str], str | None]:
    key = f"{hub.endpoint()} {source.text} {source.revision} {source.is_gguf}"
    entry = recall("hub", key)
    if entry is None or not 0 <= time.time() - entry["time"] < _FRESH_SECONDS:
        try:
            entry = _fetch(source)
            remember("hub", key, entry)
        except ModelError as error:
            # Weights that are already downloaded still serve, whatever the hub says today.
            with suppress(ModelError, OSError):
                return _read_downloaded(source)
            if entry is None or not isinstance(error, hub.HubUnreachable):
                raise
    if source.is_gguf:
        return describe_gguf(entry["headers"]), entry["files"], entry["commit"]
    from kvserve.model.config import describe_config

    return (
        describe_config(entry["config"], entry["quant_config"], entry["bytes"]),
        entry["files"],
        entry["commit"],
    )


def _fetch(source: Source) -> dict[str, Any]:
    with hub.HubRepo(source.repo, source.revision) as repo:
        sizes, commit = repo.listing()
        entry = {"time": time.time(), "commit": commit}
        if source.is_gguf:
            files = gguf_files(sizes, source.quant, source.repo)
            if not all(sizes[name] for name in files):
                raise hub.HubUnreachable(f"{hub.endpoint()} gives no file sizes for {source.repo}.")
            headers = shard_headers(
                read_header(partial(repo.read_range, name), sizes[name], name) for name in files
            )
            return entry | {"files": files, "headers": headers}
        if "config.json" not in sizes:
            raise ModelError(
                f"{source.repo} has no config.json; if it holds GGUF files, name it as model.gguf."
            )
        config = repo.read_json("config.json")
        quant_config = repo.read_json("hf_quant_config.json") if "hf_quant_config.json" in sizes else None
    if not isinstance(config, dict) or not isinstance(quant_config, dict | None):
        raise ModelError(f"The config of {source.repo} holds no JSON object; name another model.")
    files = weight_files(sizes)
    size = sum(sizes[name] for name in files)
    return entry | {"files": files, "config": config, "quant_config": quant_config, "bytes": size}


def _read_downloaded(source: Source) -> tuple[Model, list[str], str]:
    snapshot = hub.downloaded_snapshot(source.repo, source.revision)
    if snapshot is None:
        raise ModelError(f"{source.repo} is not downloaded.")
    if not source.is_gguf:
        model, files = local.read_folder(snapshot)
    else:
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf")]
        files = gguf_files(names, source.quant, source.repo)
        model = local.read_gguf(snapshot / files[0])[0]
    if not files:
        raise ModelError(f"The weights of {source.repo} are not downloaded.")
    return model, files, snapshot.name
