"""Small GGUFs of architectures whose caches differ in kind."""

import gguf

from tests import corpus
from tests.tiny_models import write_gguf

KINDS = {row["name"]: row for row in corpus.recorded_rows("llamacpp/cache-kinds.jsonl")}


def written(spec, folder):
    architecture = spec["metadata"]["general.architecture"][1]
    keys = {key.removeprefix(f"{architecture}."): value for key, (_, value) in spec["metadata"].items()}
    del keys["general.architecture"]
    tensors = {name: (shape[::-1], gguf.GGMLQuantizationType[kind]) for name, shape, kind in spec["tensors"]}
    return write_gguf(folder / f"{architecture}.gguf", architecture, keys, tensors)
