"""Find a model's metadata: its files, the hub, the cache, and last `model.shape`."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvserve.core.errors import ModelError
from kvserve.core.records import record
from kvserve.core.secrets import masked
from kvserve.core.storage import fingerprint, recall, remember
from kvserve.model import hub, local
from kvserve.model.description import Model
from kvserve.model.files import gguf_files, is_found_by_quant, projector_file, quantizations, weight_files
from kvserve.model.gguf import describe_gguf
from kvserve.model.gguf_header import read_header, shard_headers
from kvserve.model.loading import USUAL_LOADING, Loading
from kvserve.model.params import read_config
from kvserve.model.shape import describe_shape
from kvserve.profile.schema import ModelFiles, Shape
from kvserve.profile.values import OLLAMA

_FRESH_SECONDS = 24 * 3600
_ENTRY_VERSION = "3"

Outages = dict[object, hub.HubUnreachable]
"""What the hub has failed to answer, so that planning several engines waits for it only once."""


@record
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
    projector: str | None = None
    """The repository's image or audio encoder, where the engine loads it."""
    projector_bytes: int = 0
    is_found_by_quant: bool = True
    """False where llama.cpp must be told the file, since `repo:quant` would lead it to another or none."""
    ollama_name: str | None = None
    """What Ollama calls it, where it was named so."""
    quants: tuple[tuple[str, str], ...] = ()
    """What else the repository offers, and this one too: see `files.quantizations`."""

    @property
    def is_local(self) -> bool:
        return Path(self.text).is_absolute()

    @property
    def repo(self) -> str:
        return self.text.partition(":")[0]

    @property
    def quant(self) -> str | None:
        return self.text.partition(":")[2] or None

    @property
    def file_to_name(self) -> str | None:
        """The file in the repository, for an engine that would not find it by `repo:quant`."""
        if self.is_local:
            return None
        if self.files:
            return None if self.is_found_by_quant else self.files[0]
        return self.quant if self.text.lower().endswith(".gguf") else None

    @property
    def projector_path(self) -> str | None:
        """Known once `text` is the path of the downloaded model."""
        if not (self.projector and self.is_local):
            return None
        return self.text.removesuffix(self.files[0]) + self.projector


@record
class ModelFacts:
    source: Source
    model: Model
    from_shape: bool = False
    problem: ModelError | None = None
    """Why the model's own metadata could not be read."""
    loading: Loading = USUAL_LOADING
    fingerprint: str = ""
    """Changes with the model's files. It is empty where they were not read."""

    def completed_by(self, shape: Shape | None) -> "ModelFacts":
        """A shape stands in for layers that are not known."""
        if self.model.layers or shape is None:
            return self
        shaped = describe_shape(shape)
        kept = ("weights", "max_context", "architecture", "has_own_code")
        known = {key: getattr(self.model, key) or getattr(shaped, key) for key in kept}
        return replace(self, model=replace(shaped, **known), from_shape=True)


def source_for(options: ModelFiles, *, prefers_gguf: bool) -> Source:
    is_gguf = bool(options.gguf) and (prefers_gguf or not options.hf)
    return Source((options.gguf if is_gguf else options.hf) or "", is_gguf, options.revision)


def read_model(
    options: ModelFiles,
    *,
    prefers_gguf: bool,
    loading: Loading = USUAL_LOADING,
    outages: Outages | None = None,
) -> ModelFacts:
    source = source_for(options, prefers_gguf=prefers_gguf)
    problem, stamp = None, ""
    try:
        if source.is_gguf and source.text.startswith(OLLAMA):
            from kvserve.model.stores import ollama_weights

            source = replace(source, ollama_name=source.text.removeprefix(OLLAMA))
            source = replace(source, text=str(ollama_weights(source.text)))
        if source.is_local:
            model, source = _read_local(source, loading)
        else:
            model, source = _read_hub(source, loading, {} if outages is None else outages)
        stamp = _fingerprint(source)
    except (ModelError, OSError) as error:
        unreadable = f"{source.text} cannot be read ({getattr(error, 'strerror', error)}); check the path."
        problem = error if isinstance(error, ModelError) else ModelError(unreadable)
        model = Model(unknown_reason="its metadata could not be read")
    known = ModelFacts(source, model, problem=problem, loading=loading, fingerprint=stamp)
    return known.completed_by(options.shape)


def _fingerprint(source: Source) -> str:
    if not source.is_local:
        return source.commit or ""
    return fingerprint(map(Path, source.files) if source.is_gguf else sorted(Path(source.text).iterdir()))


def _read_local(source: Source, loading: Loading) -> tuple[Model, Source]:
    path = Path(source.text)
    if source.is_gguf and path.is_dir():
        path /= gguf_files([entry.name for entry in path.iterdir()], None, str(path))[0]
    if source.is_gguf:
        model, files = local.read_gguf(path)
    else:
        model, files = local.read_folder(path, prefers_consolidated=loading.prefers_consolidated)
    return model, replace(source, files=tuple(files))


def _read_hub(source: Source, loading: Loading, outages: Outages) -> tuple[Model, Source]:
    hub_address = masked(loading.endpoint)
    key = f"{hub_address} {source.text} {source.revision} {source.is_gguf} {loading.prefers_consolidated}"
    entry = recall("hub", key, _ENTRY_VERSION)
    if entry is None or not 0 <= time.time() - entry["time"] < _FRESH_SECONDS:
        try:
            if outage := outages.get((source, loading.env)):
                raise outage
            entry = _fetch(source, loading)
            remember("hub", key, entry, _ENTRY_VERSION)
        except ModelError as error:
            if isinstance(error, hub.HubUnreachable):
                outages[source, loading.env] = error
            # Weights that are already downloaded still serve, whatever the hub says today.
            with suppress(ModelError, OSError):
                return _read_downloaded(source, loading)
            if entry is None or not isinstance(error, hub.HubUnreachable):
                raise
    source = replace(source, files=tuple(entry["files"]), commit=entry["commit"])
    if source.is_gguf:
        return describe_gguf(entry["headers"]), _among(source, entry["sizes"], loading)
    from kvserve.model.config import describe_config

    return describe_config(entry["config"], entry["quant_config"], entry["bytes"]), source


def _among(source: Source, sizes: dict[str, int], loading: Loading) -> Source:
    """The GGUF source, with what follows from the repository's other files."""
    projector = projector_file(sizes, source.files[0]) if loading.takes_projector else None
    return replace(
        source,
        projector=projector,
        projector_bytes=sizes[projector] if projector else 0,
        is_found_by_quant=is_found_by_quant(sizes, source.quant, source.files[0]),
        quants=quantizations(sizes, source.files[0]),
    )


def _fetch(source: Source, loading: Loading) -> dict[str, Any]:
    with hub.HubRepo(source.repo, source.revision, loading) as repo:
        sizes, commit = repo.listing()
        entry = {"time": time.time(), "commit": commit}
        if source.is_gguf:
            files = gguf_files(sizes, source.quant, source.repo)
            if not all(sizes[name] for name in files):
                raise hub.HubUnreachable(f"{repo.hub} gives no file sizes for {source.repo}.")
            headers = shard_headers(
                read_header(partial(repo.read_range, name), sizes[name], name) for name in files
            )
            return entry | {"files": files, "headers": headers, "sizes": sizes}
        config = read_config(sizes, repo.read_json, source.repo)
        quant_config = repo.read_json("hf_quant_config.json") if "hf_quant_config.json" in sizes else None
        files = weight_files(sizes, repo.read_json, prefers_consolidated=loading.prefers_consolidated)
    size = sum(sizes[name] for name in files)
    return entry | {"files": files, "config": config, "quant_config": quant_config, "bytes": size}


def _read_downloaded(source: Source, loading: Loading) -> tuple[Model, Source]:
    snapshot = loading.snapshot(source.repo, source.revision)
    if snapshot is None:
        raise ModelError(f"{source.repo} is not downloaded.")
    source = replace(source, commit=snapshot.name)
    if source.is_gguf:
        paths = (path for path in snapshot.rglob("*.gguf") if path.exists())
        sizes = {path.relative_to(snapshot).as_posix(): path.stat().st_size for path in paths}
        source = replace(source, files=tuple(gguf_files(sizes, source.quant, source.repo)))
        return local.read_gguf(snapshot / source.files[0])[0], _among(source, sizes, loading)
    model, files = local.read_folder(snapshot, prefers_consolidated=loading.prefers_consolidated)
    if not files:
        raise ModelError(f"The weights of {source.repo} are not downloaded.")
    return model, replace(source, files=tuple(files))
