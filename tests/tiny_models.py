"""GGUF files whose weights are all zero: llama.cpp allocates for them what it would for real ones.

The files are sparse, so even the 32B takes a few MB of disk. What they generate is noise.
"""

import math
import os
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Type

KINDS = ("dense", "swa", "hybrid", "head80")
_TINY_VOCABULARY = 512


def tiny_model(kind, folder) -> Path:
    """A model that llama-server serves within a second: one of KINDS, mla, moe or mtp."""
    architecture, keys, tensors = {
        "dense": lambda: _llama(context=32768, hidden=128, ffn=128, heads=2, kv_heads=1),
        "head80": lambda: _llama(context=4096, hidden=320, ffn=512, heads=4, kv_heads=2),
        "swa": _gemma3,
        "hybrid": _qwen35,
        "mla": _deepseek2,
        "moe": _qwen3moe,
        "mtp": _qwen35_with_mtp,
    }[kind]()
    return write_gguf(Path(folder) / f"tiny-{kind}.gguf", architecture, keys, tensors)


def sparse_moe(folder) -> Path:
    """3.5 GiB, in 12 layers."""
    return write_gguf(
        Path(folder) / "sparse-moe.gguf", *_qwen3moe(layers=12, hidden=1024, ffn=1024, experts=48)
    )


def sparse_32b(folder) -> Path:
    """The shape, tensor types and vocabulary size of Qwen2.5-32B-Instruct in Q4_K_M."""
    layers, hidden, ffn, kv_width, vocabulary = 64, 5120, 27648, 1024, 152064
    keys = _keys(layers, context=32768, hidden=hidden, ffn=ffn, heads=40, kv_heads=8, rope_base=1e6)
    tensors = _ends(hidden, vocabulary, Type.Q4_K, output=Type.Q6_K)
    for index in range(layers):
        # Q4_K_M spends more bits on the first and last eighth of the layers, and on every third between.
        wider = Type.Q6_K if not 8 <= index < 56 or (index - 8) % 3 == 2 else Type.Q4_K
        block = _attention(hidden, hidden, kv_width, Type.Q4_K) | _feed_forward(hidden, ffn, Type.Q4_K)
        block |= _norms(attn_norm=hidden, ffn_norm=hidden)
        block |= {"attn_v.weight": ((kv_width, hidden), wider), "ffn_down.weight": ((hidden, ffn), wider)}
        widths = {"q": hidden, "k": kv_width, "v": kv_width}
        block |= {f"attn_{part}.bias": ((width,), Type.F32) for part, width in widths.items()}
        tensors |= _in_layers([index], block)
    path = Path(folder) / "sparse-32b-q4_k_m.gguf"
    return write_gguf(path, "qwen2", keys, tensors, vocabulary, gguf.LlamaFileType.MOSTLY_Q4_K_M)


def tiny_adapter(folder) -> Path:
    """A LoRA adapter for the moe model."""
    pair = {"attn_q.weight.lora_a": ((64, 128), Type.F32), "attn_q.weight.lora_b": ((128, 64), Type.F32)}
    texts = {"general.type": "adapter", "adapter.type": "lora"}
    return write_gguf(
        Path(folder) / "tiny-lora.gguf", "qwen3moe", {}, _in_layers(range(6), pair), texts=texts
    )


def write_gguf(
    path,
    architecture,
    keys,
    tensors,
    vocabulary=_TINY_VOCABULARY,
    file_type=gguf.LlamaFileType.MOSTLY_F16,
    texts=None,
):
    """`keys` lack the architecture's prefix; `tensors` maps a name to its shape (rows first) and type."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(path.stem)
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    adders = {
        int: writer.add_uint32,
        float: writer.add_float32,
        bool: writer.add_bool,
        list: writer.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](f"{architecture}.{key}", value)
    for key, text in (texts or {}).items():
        writer.add_string(key, text)
    _add_vocabulary(writer, vocabulary)
    data_bytes = 0
    for name, (shape, kind) in tensors.items():
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block_values * block_bytes
        writer.add_tensor_info(name, shape, "float32", size, raw_dtype=kind)
        data_bytes += writer.ggml_pad(size, writer.data_alignment)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path


def _add_vocabulary(writer, size):
    tokens = [("<unk>", gguf.TokenType.UNKNOWN), ("<s>", gguf.TokenType.CONTROL)]
    tokens += [("</s>", gguf.TokenType.CONTROL)]
    tokens += [(f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)]
    tokens += [(f"\u2581w{index}", gguf.TokenType.NORMAL) for index in range(len(tokens), size)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([int(kind) for _, kind in tokens])
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def _llama(context, hidden, ffn, heads, kv_heads):
    head = hidden // heads
    keys = _keys(2, context, hidden, ffn, heads, kv_heads, rope_base=1e4)
    keys |= {"vocab_size": _TINY_VOCABULARY, "rope.dimension_count": head}
    block = _attention(hidden, hidden, kv_heads * head) | _feed_forward(hidden, ffn)
    block |= _norms(attn_norm=hidden, ffn_norm=hidden)
    return "llama", keys, _ends(hidden, output=Type.F16) | _in_layers(range(2), block)


def _gemma3():
    keys = _keys(6, context=32768, hidden=64, ffn=128, heads=2, kv_heads=1, rope_base=1e6)
    keys |= {"attention.key_length": 64, "attention.value_length": 64, "attention.sliding_window": 512}
    names = ("attn", "ffn", "attn_q", "attn_k", "post_attention", "post_ffw")
    block = _attention(64, 128, 64) | _feed_forward(64, 128) | _norms(**{f"{n}_norm": 64 for n in names})
    return "gemma3", keys, _ends(64) | _in_layers(range(6), block)


def _qwen35():
    keys = _keys(4, context=32768, hidden=64, ffn=128, heads=2, kv_heads=1, rope_base=1e7)
    keys |= {"attention.key_length": 64, "attention.value_length": 64, "full_attention_interval": 4}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 64}
    keys |= {"ssm.time_step_rank": 2, "ssm.group_count": 1}
    every = _feed_forward(64, 128) | _norms(attn_norm=64, post_attention_norm=64)
    recurrent = _norms(ssm_norm=64) | _matrices(
        Type.F16,
        attn_qkv=(256, 64),
        attn_gate=(128, 64),
        ssm_beta=(2, 64),
        ssm_alpha=(2, 64),
        ssm_out=(64, 128),
    )
    recurrent |= _matrices(Type.F32, ssm_conv1d=(256, 4))
    recurrent |= {"ssm_dt.bias": ((2,), Type.F32), "ssm_a": ((2,), Type.F32)}
    # The query projection also holds the output gate.
    attention = _attention(64, 128, 64) | _matrices(Type.F16, attn_q=(256, 64))
    attention |= _norms(attn_q_norm=64, attn_k_norm=64)
    tensors = _ends(64, output=Type.F16) | _in_layers(range(3), every | recurrent)
    return "qwen35", keys, tensors | _in_layers([3], every | attention)


def _qwen35_with_mtp():
    architecture, keys, tensors = _qwen35()
    block = {name.removeprefix("blk.3."): each for name, each in tensors.items() if name.startswith("blk.3.")}
    block |= _matrices(Type.F16, **{"nextn.eh_proj": (64, 128)})
    block |= _norms(**{f"nextn.{name}": 64 for name in ("enorm", "hnorm", "shared_head_norm")})
    return (
        architecture,
        keys | {"block_count": 5, "nextn_predict_layers": 1},
        tensors | _in_layers([4], block),
    )


def _qwen3moe(layers=6, hidden=128, ffn=256, experts=4):
    """Its output matrix is the embedding."""
    keys = _keys(layers, 32768, hidden, ffn, heads=hidden // 64, kv_heads=hidden // 128, rope_base=1e6)
    keys |= {"expert_count": experts, "expert_used_count": 2, "expert_feed_forward_length": ffn}
    block = _attention(hidden, hidden, hidden // 2) | _matrices(Type.F32, ffn_gate_inp=(experts, hidden))
    block |= _norms(attn_norm=hidden, ffn_norm=hidden, attn_q_norm=64, attn_k_norm=64)
    wide = (experts, ffn, hidden)
    block |= _matrices(Type.F16, ffn_gate_exps=wide, ffn_up_exps=wide, ffn_down_exps=(experts, hidden, ffn))
    return "qwen3moe", keys, _ends(hidden) | _in_layers(range(layers), block)


def _deepseek2():
    keys = _keys(2, context=4096, hidden=128, ffn=128, heads=2, kv_heads=1, rope_base=1e4)
    keys |= {"attention.q_lora_rank": 64, "attention.kv_lora_rank": 64, "rope.dimension_count": 32}
    keys |= {"attention.key_length": 96, "attention.value_length": 64}
    keys |= {"attention.key_length_mla": 64, "attention.value_length_mla": 32}
    keys |= {"leading_dense_block_count": 2, "expert_feed_forward_length": 32, "expert_weights_scale": 1.0}
    keys |= {"expert_count": 2, "expert_used_count": 1, "expert_shared_count": 1}
    keys |= {"rope.scaling.yarn_log_multiplier": 0.1}
    block = _feed_forward(128, 128) | _norms(attn_norm=128, ffn_norm=128, attn_q_a_norm=64, attn_kv_a_norm=64)
    block |= _matrices(Type.F16, attn_q_a=(64, 128), attn_q_b=(128, 64), attn_kv_a_mqa=(96, 128))
    block |= _matrices(Type.F16, attn_k_b=(2, 64, 32), attn_v_b=(2, 32, 64), attn_output=(128, 64))
    return "deepseek2", keys, _ends(128, output=Type.F16) | _in_layers(range(2), block)


def _keys(layers, context, hidden, ffn, heads, kv_heads, rope_base):
    return {
        "block_count": layers,
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": rope_base,
    }


def _ends(hidden, vocabulary=_TINY_VOCABULARY, kind=Type.F16, output=None):
    tensors = _matrices(kind, token_embd=(vocabulary, hidden)) | _norms(output_norm=hidden)
    return tensors if output is None else tensors | _matrices(output, output=(vocabulary, hidden))


def _attention(hidden, query_width, kv_width, kind=Type.F16):
    query, stored = (query_width, hidden), (kv_width, hidden)
    return _matrices(kind, attn_q=query, attn_k=stored, attn_v=stored, attn_output=(hidden, query_width))


def _feed_forward(hidden, ffn, kind=Type.F16):
    return _matrices(kind, ffn_gate=(ffn, hidden), ffn_up=(ffn, hidden), ffn_down=(hidden, ffn))


def _matrices(kind, **shapes):
    return {f"{name}.weight": (shape, kind) for name, shape in shapes.items()}


def _norms(**widths):
    return {f"{name}.weight": ((width,), Type.F32) for name, width in widths.items()}


def _in_layers(indexes, block):
    return {f"blk.{index}.{name}": tensor for index in indexes for name, tensor in block.items()}
