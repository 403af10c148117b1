"""Convert a plain Llama checkpoint to a Q8_0 GGUF, without torch."""

import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from kvserve.core.errors import ModelError
from kvserve.fetch.tokenizer import Vocabulary, not_convertible, read_vocabulary
from kvserve.model.conversion import Q8_BLOCK, obstacle_to_conversion
from kvserve.model.description import Model
from kvserve.model.local import read_folder
from kvserve.model.metadata import Metadata

_TOP_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
_DEFAULT_ROPE_BASE = 10_000.0

Array = np.ndarray[Any, Any]


def convert(folder: Path, target: Path, on_progress: Callable[[int, int], None]) -> None:
    """Write `target` whole or not at all. The caller holds the lock on it."""
    model, files = read_folder(folder)
    obstacle = obstacle_to_conversion(model) or model.unknown_reason
    if obstacle or not files or not all(name.endswith(".safetensors") for name in files):
        raise not_convertible(obstacle or "it has no safetensors files")
    vocabulary = read_vocabulary(folder, model)
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "llama")
    try:
        tensors = {name: data for file in files for name, data in _tensors(folder / file, model)}
        if len(tensors) != len(_LAYER_NAMES) * len(model.layers) + len(_TOP_NAMES) - model.tied_embeddings:
            raise not_convertible("some of its tensors are missing")
        _add_metadata(writer, model, vocabulary, len(tensors["blk.0.ffn_up.weight"]))
        _write(writer, tensors, model, on_progress)
        writer.close()
        partial.replace(target)
    except OSError as error:
        raise ModelError(
            f"Cannot write {target} ({error.strerror or error}); make room, or set KVSERVE_CACHE_DIR."
        ) from error
    except (ArithmeticError, LookupError, TypeError, ValueError, struct.error) as error:
        raise not_convertible(f"its config, tokenizer or tensors hold an unusable value ({error})") from error
    finally:
        # On a full disk, closing fails as the write did.
        with suppress(OSError):
            writer.close()
        partial.unlink(missing_ok=True)


def _tensors(path: Path, model: Model) -> Iterator[tuple[str, Array]]:
    """Read by hand, because the numpy loader of safetensors has no bf16."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        table = json.loads(file.read(length))
    for name, entry in table.items():
        is_copy = name == "lm_head.weight" and model.tied_embeddings
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq") or is_copy:
            continue
        if entry["dtype"] not in _STORED_AS:
            raise not_convertible(f"{name} is stored as {entry['dtype']}")
        offset = 8 + length + entry["data_offsets"][0]
        yield (
            _gguf_name(name),
            np.memmap(path, _STORED_AS[entry["dtype"]], "r", offset, tuple(entry["shape"])),
        )


def _gguf_name(name: str) -> str:
    layer = re.fullmatch(r"model\.layers\.(\d+)\.(.+)\.weight", name)
    if layer and layer[2] in _LAYER_NAMES:
        return f"blk.{layer[1]}.{_LAYER_NAMES[layer[2]]}.weight"
    if name.removesuffix(".weight") in _TOP_NAMES:
        return f"{_TOP_NAMES[name.removesuffix('.weight')]}.weight"
    raise not_convertible(f"plain Llama has no tensor {name}")


def _write(
    writer: Any, tensors: dict[str, Array], model: Model, on_progress: Callable[[int, int], None]
) -> None:
    """The table goes first, so that only one tensor at a time is in memory."""
    types = gguf.GGMLQuantizationType
    kinds = {
        name: types.Q8_0 if data.ndim == 2 and data.shape[1] % Q8_BLOCK == 0 else types.F32
        for name, data in tensors.items()
    }
    for name, data in tensors.items():
        values, block_bytes = gguf.GGML_QUANT_SIZES[kinds[name]]
        writer.add_tensor_info(
            name, data.shape, np.dtype("<f4"), data.size // values * block_bytes, kinds[name]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (name, data) in enumerate(tensors.items(), start=1):
        floats = (data.astype("<u4") << 16).view("<f4") if data.dtype == "<u2" else data.astype("<f4")
        if ".attn_q." in name or ".attn_k." in name:
            floats = _interleave_halves(floats, model.attentions[0].head_dim)
        writer.write_tensor_data(gguf.quants.quantize(np.asarray(floats), kinds[name]))
        on_progress(done, len(tensors))


def _interleave_halves(rows: Array, head_dim: int) -> Array:
    """The checkpoint rotates value i of a head with value i + half; llama.cpp rotates neighbours."""
    within_head = np.arange(head_dim).reshape(2, -1).T.ravel()
    return np.take(rows, (np.arange(0, len(rows), head_dim)[:, None] + within_head).ravel(), axis=0)


def _add_metadata(writer: Any, model: Model, vocabulary: Vocabulary, ffn_size: int) -> None:
    config, attention = Metadata(model.config), model.attentions[0]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(len(model.layers))
    writer.add_context_length(model.max_context or 2048)
    writer.add_embedding_length(model.hidden_size)
    writer.add_feed_forward_length(ffn_size)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.head_dim)
    writer.add_rope_dimension_count(attention.head_dim)
    rope = config | config.section("rope_parameters")
    writer.add_rope_freq_base(float(rope.get("rope_theta") or _DEFAULT_ROPE_BASE))
    writer.add_layer_norm_rms_eps(float(config.get("rms_norm_eps") or 1e-6))
    writer.add_vocab_size(len(vocabulary.tokens))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.splitter)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types([gguf.TokenType[kind] for kind in vocabulary.kinds])
    writer.add_token_merges(vocabulary.merges)
    for role, token in vocabulary.special.items():
        getattr(writer, f"add_{role}_token_id")(token)
    writer.add_add_bos_token(False)
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)
