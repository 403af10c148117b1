"""The smallest checkpoint that kvserve converts."""

import json
import struct

from kvserve.fetch.convert import _LAYER_NAMES
from kvserve.fetch.tokenizer import _SPLITTERS

WIDTH = 64


def tiny_checkpoint(folder, **config):
    matrices = {f"layers.0.{name}": "norm" not in name for name in _LAYER_NAMES}
    table, end = {}, 0
    for name, is_matrix in (matrices | {"embed_tokens": True, "norm": False}).items():
        start, end = end, end + 2 * WIDTH ** (1 + is_matrix)
        shape = [WIDTH] * (1 + is_matrix)
        table[f"model.{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), WIDTH)
    counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 2048}
    files = {
        "config.json": {"model_type": "llama", "tie_word_embeddings": True} | sizes | counts | config,
        "tokenizer.json": {
            "pre_tokenizer": {"pretokenizers": _SPLITTERS["smollm"]},
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": ["a b"]},
        },
        "tokenizer_config.json": {"chat_template": "first"},
    }
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    header = json.dumps(table).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(end))
    return folder
