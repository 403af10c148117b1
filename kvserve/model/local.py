"""Read a model's metadata from a folder or a GGUF file on this machine."""

import json
import struct
from functools import cache
from pathlib import Path
from typing import Any

from kvserve.core.errors import ModelError, UsageError
from kvserve.core.storage import fingerprint, recall, remember
from kvserve.core.textfile import read_text
from kvserve.core.units import MIB, format_size
from kvserve.model.description import Model
from kvserve.model.files import indexed_files, weight_files
from kvserve.model.gguf import describe_gguf, shard_names
from kvserve.model.gguf_header import Header, read_header, refuse_lfs_pointer, shard_headers
from kvserve.model.params import read_config

_LARGEST_JSON = 100 * MIB
_HEADER_VERSION = 2
_INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, _LARGEST_JSON))
    except UsageError as error:
        raise ModelError(f"{error}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON ({error}); download it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} holds no JSON object; download it again.")
    return content


def read_folder(folder: Path, *, prefers_consolidated: bool = False) -> tuple[Model, list[str]]:
    """The description, and the weight files that are there."""
    from kvserve.model.config import describe_config

    if not folder.is_dir():
        what = "is not a folder" if folder.exists() else "does not exist"
        raise ModelError(f"{folder} {what}; name the folder that holds the model's config.json.")

    @cache
    def read(name: str) -> dict[str, Any]:
        return read_json(folder / name)

    names = {path.name for path in folder.iterdir()}
    config = read_config(names, read, str(folder))
    listed = indexed_files(read(_INDEX)) if _INDEX in names else []
    names.update(name for name in listed if "/" in name and (folder / name).exists())
    files = weight_files(names, read, prefers_consolidated=prefers_consolidated)
    size = sum(_checked_size(folder / name) for name in files)
    missing = [name for name in listed if name not in names]
    if missing and files and not (prefers_consolidated and files[0].startswith("consolidated")):
        raise ModelError(f"{folder} lacks {missing[0]}; finish the download.")
    quant_config = read("hf_quant_config.json") if "hf_quant_config.json" in names else None
    return describe_config(config, quant_config, size), files


def _checked_size(path: Path) -> int:
    size = path.stat().st_size
    stamp = fingerprint([path])
    if recall("whole", str(path), stamp):
        return size
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(start, str(path))
        if path.suffix == ".safetensors":
            try:
                (length,) = struct.unpack_from("<Q", start)
                file.seek(8)
                table = json.loads(file.read(min(length, _LARGEST_JSON)))
                ends = (entry["data_offsets"][1] for name, entry in table.items() if name != "__metadata__")
                is_whole = 8 + length + max(ends, default=0) <= size
            except (struct.error, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                is_whole = False
            if not is_whole:
                raise ModelError(f"{path} is cut short or damaged at {format_size(size)}; download it again.")
    remember("whole", str(path), True, stamp)
    return size


def read_gguf(path: Path) -> tuple[Model, list[str]]:
    """The description, and the model's files, the first shard first."""
    shards = [path.with_name(name) for name in shard_names(path.name)]
    for shard in (path, *shards):
        if not shard.is_file():
            advice = (
                "correct the path" if shard == path else "it is a part of the split model, so download it too"
            )
            raise ModelError(f"{shard} does not exist; {advice}.")
    stamp = f"{_HEADER_VERSION} {fingerprint(shards)}"
    headers = recall("gguf", str(shards[0]), stamp)
    if headers is None:
        headers = shard_headers(map(_header, shards))
        remember("gguf", str(shards[0]), headers, stamp)
    return describe_gguf(headers), [str(shard) for shard in shards]


def _header(path: Path) -> Header:
    with path.open("rb") as file:

        def read(offset: int, length: int) -> bytes:
            file.seek(offset)
            return file.read(length)

        return read_header(read, path.stat().st_size, str(path))
