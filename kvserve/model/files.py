"""Which files of a folder or repository are the weights."""

import re
from collections.abc import Collection

from kvserve.core.errors import ModelError
from kvserve.model.gguf import shard_names

DEFAULT_QUANT = "Q4_K_M"


def weight_files(names: Collection[str]) -> list[str]:
    """The one set that an engine loads. Repositories often hold the same weights twice."""
    top = [name for name in names if "/" not in name]
    for pattern in (
        r"(?!consolidated|adapter).*\.safetensors",
        r"consolidated.*\.safetensors",
        r"pytorch_model.*\.bin",
    ):
        if found := sorted(name for name in top if re.fullmatch(pattern, name)):
            return found
    return []


def gguf_files(names: Collection[str], quant: str | None, where: str) -> list[str]:
    """The files of one quantization, the first shard first."""
    models = sorted(
        {
            shard_names(name)[0]
            for name in names
            if name.lower().endswith(".gguf") and "mmproj" not in name.lower()
        }
    )
    wanted = re.escape(quant or DEFAULT_QUANT)
    pattern = re.compile(rf"(^|[-._/]){wanted}((-\d{{5}}-of-\d{{5}})?\.gguf)?$", re.IGNORECASE)
    matches = [name for name in models if pattern.search(name)] or (
        models if not quant and len(models) == 1 else []
    )
    if not matches:
        offered = (
            f"write one of {', '.join(models[:12])} after the colon" if models else "it holds no GGUF at all"
        )
        raise ModelError(f"{where} has no {quant or DEFAULT_QUANT} GGUF; {offered}.")
    shards = shard_names(min(matches, key=len))
    if missing := [name for name in shards if name not in names]:
        raise ModelError(f"{where} lacks {missing[0]}, a part of the split model; download every part.")
    return shards
