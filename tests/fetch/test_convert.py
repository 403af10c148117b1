"""The converter, against the original tokenizer and a plain implementation of the original model."""

import json
import os
import shutil
import struct

import numpy as np
import pytest

from kvserve.core.errors import ModelError
from kvserve.fetch.convert import convert
from tests.support import needs_module

TEXTS = [
    "In 1999, 12345.678 people paid $3,000,000 (or 42%) on 2026-12-25 at 07:30.",
    "def f(x):\n\treturn  {'a': x**2}   # comment\n\n\n    pass\r\n",
    "I'm sure they'll say we've DON'T it's   spaced  out ",
    "Größe, naïve café; Привет, мир! 東京は日本の首都です。 مرحبا 🙂👍🏽",
    "<|im_start|>user\nhttps://example.org/a_b?c=1&d=2<|im_end|>\n",
    "x1y22z333  4444\n55 ½ ² 007",
]


@pytest.fixture(scope="module")
def llama(smollm2_gguf):
    needs_module("llama_cpp")
    from llama_cpp import Llama

    return Llama(str(smollm2_gguf), n_ctx=256, logits_all=True, verbose=False, n_threads=1, n_threads_batch=1)


@pytest.fixture(scope="module")
def original_ids(smollm2):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("text", TEXTS)
def test_tokens_are_those_of_the_original_tokenizer(llama, original_ids, text):
    assert llama.tokenize(text.encode(), special=True) == original_ids(text)


def original_logits(folder, ids):
    """Llama's forward pass on the checkpoint's own tensors, with its own RoPE layout."""
    config, raw = (
        json.loads((folder / "config.json").read_text()),
        (folder / "model.safetensors").read_bytes(),
    )
    (length,) = struct.unpack_from("<Q", raw)
    table = json.loads(raw[8 : 8 + length])

    def weight(name):
        entry = table[f"model.{name}.weight"]
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        return (np.frombuffer(raw[start:end], "<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weight(name)

    heads, size = config["num_attention_heads"], config["hidden_size"] // config["num_attention_heads"]
    angles = np.outer(np.arange(len(ids)), config["rope_theta"] ** (-np.arange(0, size, 2) / size))

    def project(x, name, rotated=True):
        split = (x @ weight(name).T).reshape(len(ids), -1, size).transpose(1, 0, 2)
        split = np.repeat(split, heads // len(split), axis=0)
        turned = (split[..., : size // 2] + 1j * split[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1).astype("f4") if rotated else split

    x = weight("embed_tokens")[ids]
    for layer in (f"layers.{number}" for number in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(h, f"{layer}.self_attn.{name}_proj", name != "v") for name in "qkv")
        scores = np.where(np.tri(len(ids)), q @ k.transpose(0, 2, 1) / size**0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(len(ids), -1)
        x = x + mixed @ weight(f"{layer}.self_attn.o_proj").T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weight(f"{layer}.mlp.{name}_proj").T for name in ("gate", "up"))
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ weight(f"{layer}.mlp.down_proj").T
    return norm(x, "norm") @ weight("embed_tokens").T


def test_greedy_choices_are_those_of_the_original_weights(llama, original_ids, smollm2):
    ids = original_ids(
        "The old lighthouse keeper climbed the stairs every evening to light the lamp. One evening the "
        "lighthouse keeper found that the lamp was already lit, and he climbed the stairs to see who lit it."
    )
    llama.reset()
    llama.eval(ids)
    agreement = llama.scores[: len(ids)].argmax(-1) == original_logits(smollm2, ids).argmax(-1)
    assert agreement.mean() >= 0.9


@pytest.fixture
def altered(smollm2, tmp_path):
    def alter(name, change):
        folder = tmp_path / "model"
        shutil.copytree(smollm2, folder, copy_function=os.symlink)
        content = json.loads((folder / name).read_text())
        (folder / name).unlink()
        (folder / name).write_text(json.dumps(content | change))
        return folder

    return alter


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", {"model_type": "qwen2"}, "architecture is qwen2"),
        ("config.json", {"rope_scaling": {"rope_type": "llama3"}}, "llama3 RoPE"),
        ("config.json", {"num_hidden_layers": 31}, "tensors are missing"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "ByteLevel", "use_regex": True}}, "tokenizer"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "tokenizer"),
    ],
)
def test_anything_else_is_refused(altered, tmp_path, name, change, words):
    with pytest.raises(ModelError, match=rf"{words}.*model\.gguf"):
        convert(altered(name, change), tmp_path / "out.gguf", lambda done, total: None)
    assert not list(tmp_path.glob("out*"))


def test_an_interrupted_conversion_leaves_nothing(smollm2, tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(smollm2, tmp_path / "out.gguf", interrupt)
    assert not list(tmp_path.glob("out*"))
