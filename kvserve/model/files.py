"""Which files of a folder or repository an engine loads."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath
from typing import Any

from kvserve.core.errors import ModelError
from kvserve.model.gguf import shard_names
from kvserve.model.metadata import Metadata

DEFAULT_QUANT = "Q4_K_M"

ReadJson = Callable[[str], dict[str, Any]]
"""Gives the content of the file of that name."""

_SHARDS = (r"(?!consolidated|adapter)[^/]*\.safetensors", "model.safetensors.index.json")
_CONSOLIDATED = (r"consolidated[^/]*\.safetensors", "consolidated.safetensors.index.json")
_PICKLES = (r"pytorch_model[^/]*\.bin", "pytorch_model.bin.index.json")
_ADAPTER = (r"adapter_model\.(safetensors|bin)", "")
# The rules for GGUF files are those of llama.cpp 1.0, common/download.cpp.
_NOT_A_MODEL = re.compile("mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")
_QUANT = re.compile(r"(?:^|[-.])((?:UD-)?(?:I?Q[2-8]|MXFP4)\w*)(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)


def weight_files(names: Collection[str], read: ReadJson, *, prefers_consolidated: bool) -> list[str]:
    """The one set that an engine loads. Repositories often hold the same weights twice."""
    forms = (_CONSOLIDATED, _SHARDS) if prefers_consolidated else (_SHARDS, _CONSOLIDATED)
    for pattern, index in (*forms, _PICKLES, _ADAPTER):
        found = sorted(name for name in names if re.fullmatch(pattern, name))
        # An index can take megabytes, and says nothing new about a single series of shards.
        if index in names and len({re.sub(r"\d+(?=-of-)", "", name) for name in found}) != 1:
            found = [name for name in indexed_files(read(index)) if name in names] or found
        if found:
            return found
    return []


def indexed_files(index: dict[str, Any]) -> list[str]:
    return sorted({str(name) for name in Metadata(index).section("weight_map").values()})


def gguf_models(names: Collection[str]) -> list[str]:
    """The first shard of each model, without projectors and drafts."""
    return [name for name in _first_parts(names) if not _NOT_A_MODEL.search(PurePosixPath(name).name)]


def gguf_files(names: Collection[str], quant: str | None, where: str) -> list[str]:
    """The files of one quantization, the first shard first. `quant` may also name a file."""
    first_parts, models = _first_parts(names), gguf_models(names)
    if not quant:
        matches = _tagged(models, DEFAULT_QUANT) or _tagged(models, "Q8_0") or models
    elif quant in names:
        matches = [quant]
    else:
        # llama.cpp knows no quantization after an underscore, and no file without its folder.
        matches = _tagged(models, quant) or _tagged(models, quant, "(^|[-./_])", "([.-]|$)")
    if not matches:
        offered = ", ".join((models or first_parts)[:12])
        advice = f"write one of {offered} after the colon" if offered else "it holds no GGUF at all"
        raise ModelError(f"{where} has no {quant or DEFAULT_QUANT} GGUF; {advice}.")
    shards = shard_names(matches[0])
    if missing := [name for name in shards if name not in names]:
        raise ModelError(f"{where} lacks {missing[0]}, a part of the split model; download every part.")
    return shards


def quantizations(sizes: Mapping[str, int], file: str) -> tuple[tuple[str, str], ...]:
    """That model's quantizations of 2 to 8 bits, the largest first: what names each, and its first file."""

    def model_name(name: str) -> str:
        return _QUANT.sub("", PurePosixPath(name).name).lower()

    found = []
    for name in gguf_models(sizes):
        tag, shards = _QUANT.search(PurePosixPath(name).name), shard_names(name)
        if tag and model_name(name) == model_name(file) and all(shard in sizes for shard in shards):
            is_found = _tagged(gguf_models(sizes), tag[1])[:1] == [name]
            found.append((-sum(sizes[shard] for shard in shards), tag[1] if is_found else name, name))
    return tuple((quant, name) for _, quant, name in sorted(found))


def is_found_by_quant(names: Collection[str], quant: str | None, file: str) -> bool:
    """Whether every llama.cpp would pick this file too. Older ones take drafts, and BF16 for F16."""
    tag = quant or DEFAULT_QUANT
    candidates = [name for name in _first_parts(names) if "mmproj" not in name]
    return _tagged(candidates, tag, before="") == _tagged([file], tag) == [file] and file.endswith(".gguf")


def projector_file(names: Collection[str], model: str) -> str | None:
    """The image or audio encoder that goes with a model: the nearest in folder, then in bits."""
    folders = PurePosixPath(model).parents
    projectors = (
        name
        for name in sorted(names)
        if name.endswith(".gguf") and "mmproj" in name and PurePosixPath(name).parent in folders
    )
    return min(projectors, key=lambda name: (-name.count("/"), abs(_bits(name) - _bits(model))), default=None)


def _first_parts(names: Collection[str]) -> list[str]:
    return sorted({shard_names(name)[0] for name in names if name.lower().endswith(".gguf")})


def _tagged(names: list[str], tag: str, before: str = "(^|[-./])", after: str = "[.-]") -> list[str]:
    return [name for name in names if re.search(before + re.escape(tag) + after, name, re.IGNORECASE)]


def _bits(name: str) -> int:
    """The first number in the name's last word."""
    stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)
    found = re.search(r"[-.][A-Za-z_]*(\d{1,9})\w*$", stem, re.ASCII)
    return int(found[1]) if found else 0
