"""One engine's turn on the GPU: `up` with verification, a kill and a stop, with weights that cost nothing."""

import json
import math
import os
import shlex
import time

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvserve.backends import get_backend
from kvserve.core.releases import release
from kvserve.core.units import format_size
from kvserve.profile.loading import load_profile
from tests.supervise.harness import lives, running, wait_for, write_profile
from tests.tiny_models import tiny_model

SECONDS = {"llamacpp": 30, "llamacpp-python": 40, "vllm": 200, "sglang": 280}
"""For both starts of each engine. With the rest, they stay under ten minutes."""

_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "vocab_size": 256,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# Graphs, and FlashInfer's first build, take minutes.
_QUICK_START = {
    "vllm": {
        "args": ["--enforce-eager"],
        "env": {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"},
    },
    "sglang": {
        "args": ["--sampling-backend", "pytorch"],
        "attention_backend": "triton",
    },
}


def dummy_checkpoint(folder):
    """A small Llama whose weights are all zero, with one token for each byte."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": alphabet[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    _write_zeros(folder / "model.safetensors")
    return folder


def _write_zeros(path):
    hidden, ffn, vocabulary = (_CONFIG[key] for key in ("hidden_size", "intermediate_size", "vocab_size"))
    stored = hidden * _CONFIG["num_key_value_heads"] // _CONFIG["num_attention_heads"]
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        **{f"self_attn.{part}_proj": [hidden if part in "qo" else stored, hidden] for part in "qkvo"},
        **{f"mlp.{part}_proj": [ffn, hidden] for part in ("gate", "up")},
        "mlp.down_proj": [hidden, ffn],
    }
    shapes = {
        "model.embed_tokens": [vocabulary, hidden],
        "model.norm": [hidden],
        "lm_head": [vocabulary, hidden],
    }
    for at in range(_CONFIG["num_hidden_layers"]):
        shapes |= {f"model.layers.{at}.{name}": shape for name, shape in layer.items()}
    tensors, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        tensors[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(tensors).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + end)


def profile_for(name, folder):
    """For the first visible GPU. Skips where the engine is not installed."""
    backend, variable = get_backend(name), f"KVSERVE_TEST_{name.upper().replace('-', '_')}"
    own = dict(_QUICK_START.get(name, {}), command=shlex.split(os.environ.get(variable, "")))
    if backend.loads_gguf:
        keys = {"model": str(tiny_model("dense", folder)), "kv_cache": {"precision": "q8_0"}}
    else:
        keys = {"model": str(dummy_checkpoint(folder / "dummy")), "kv_cache": {"size": "256MiB"}}
    health = {"interval": 0.5, "stop_timeout": 10}
    keys |= {"backend": name, "context": 2048, "gpus": [0], "health": health, "backends": {name: own}}
    engine = backend.find(load_profile(keys).options(name))
    if engine is None:
        pytest.skip(f"{backend.title} is not installed; {variable} may name its command")
    if name == "sglang":
        phases = ("decode-", "prefill-") if engine.release >= release("1.0") else ("",)
        own["args"] = [*own["args"], *(f"--disable-{phase}cuda-graph" for phase in phases)]
    return keys, engine


def serve_kill_and_stop(keys, folder, seconds, gpu=None):
    """Returns the table of predicted against actual memory. `gpu` is a GpuMemory, or None on the CPU."""
    deadline = time.monotonic() + seconds
    with running(write_profile(folder, keys)) as up:
        record = up.ready(seconds=seconds)
        verdicts = {row["setting"]: row["ok"] for row in record.verified}
        assert False not in verdicts.values(), up.output
        assert verdicts["context"], up.output
        assert up.complete()["usage"]["prompt_tokens"] > 0
        first = [up.engine, *up.engine.children(recursive=True)]
        # Under WSL2 and in a container, NVML names no pid of ours, and the growth stands in.
        assert gpu is None or gpu.taken_by({each.pid for each in first}), "the engine is not on this GPU"

        # The parent alone: vLLM's worker outlives it, with all the memory.
        up.engine.kill()
        up.ready(restarts=1, seconds=deadline - time.monotonic())
        assert not any(map(lives, first))
        assert up.complete()["usage"]["prompt_tokens"] > 0

        pids = {each.pid for each in up.survivors()}
        assert up.stop() == 0
        assert up.record.state == "stopped"
        wait_for(lambda: gpu is None or (gpu.is_as_before() and not gpu.is_held_by(pids)), 10)
    return "\n".join([_row("", "predicted", "actual", "error"), *map(_compared, record.memory)])


def _compared(row):
    predicted, actual = row["predicted"], row["actual"]
    show = format_size if row["term"].endswith("bytes") else "{:,}".format
    error = f"{predicted / actual - 1:+.1%}" if predicted and actual else ""
    return _row(
        row["term"], *("unknown" if each is None else show(each) for each in (predicted, actual)), error
    )


def _row(term, *cells):
    return f"{term:<16}" + "".join(f"{cell:>12}" for cell in cells)
