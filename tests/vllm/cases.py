"""Short ways to retell a vLLM command, a recorded run or a selector's row as a profile."""

from dataclasses import replace
from functools import cache

from kvserve.backends import get_backend
from kvserve.backends.vllm.layout import layout_of
from kvserve.backends.vllm.resolve import resolve
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.model.config import describe_config
from kvserve.model.description import Model
from kvserve.planning.planner import make_plan
from tests import support

VLLM = get_backend("vllm")
ARGS = "backends.vllm.args"
FORCED = "backends.vllm.attention_backend"

GPT_OSS = {
    "layers": 24,
    "attention_heads": 64,
    "kv_heads": 8,
    "head_dim": 64,
    "sinks": True,
    "family": "gpt_oss",
    "max_context": 131072,
    "weights": "12.82GiB",
    "hidden_size": 2880,
    "ffn_size": 11520,
    "experts": 32,
    "vocab_size": 201088,
    "quantization": "mxfp4",
    "groups": [{"layers": "0-22/2", "sliding_window": 128}],
}
MLA = {
    "layers": 27,
    "attention_heads": 16,
    "kv_lora_rank": 512,
    "max_context": 163840,
    "weights": "29.26GiB",
    "family": "deepseek_v2",
    "hidden_size": 2048,
    "ffn_size": 10944,
    "vocab_size": 102400,
    "experts": 64,
}
SPARSE = {
    "layers": 61,
    "attention_heads": 128,
    "kv_lora_rank": 512,
    "index_head_dim": 128,
    "weights": "20GiB",
}
AWQ = {
    "layers": 64,
    "attention_heads": 40,
    "kv_heads": 8,
    "head_dim": 128,
    "max_context": 32768,
    "dtype": "f16",
    "weights": "18GiB",
    "hidden_size": 5120,
    "ffn_size": 27648,
    "vocab_size": 152064,
    "quantization": "awq",
}
GEMMA_4 = {
    "layers": 30,
    "attention_heads": 16,
    "kv_heads": 8,
    "head_dim": 256,
    "family": "gemma4",
    "weights": "15GiB",
    "groups": [
        {"layers": "0-4 6-10 12-16 18-22 24-28", "sliding_window": 1024},
        {"layers": "5-29/6", "head_dim": 512, "kv_heads": 2},
    ],
}


def gated_delta(layers, heads, kv_heads, value_heads, **more):
    """Qwen3.5's layout: every fourth layer attends."""
    state = {"kind": "gated-delta", "conv_values": (32 + value_heads) * 128 * 3, "ssm_dtype": "f32"}
    recurrent = " ".join(f"{at}-{at + 2}" for at in range(0, layers, 4))
    return {
        "layers": layers,
        "attention_heads": heads,
        "kv_heads": kv_heads,
        "head_dim": 256,
        "max_context": 262144,
        "vocab_size": 248320,
        **more,
        "groups": [{"layers": recurrent, "state": state | {"ssm_values": value_heads * 128 * 128}}],
    }


HYBRID = gated_delta(64, 24, 4, 48, weights="50.2GiB", hidden_size=5120, ffn_size=17408)
NEMOTRON = {
    "layers": 29,
    "attention_heads": 32,
    "kv_heads": 2,
    "head_dim": 128,
    "family": "nemotron_h",
    "weights": "58.8GiB",
    "hidden_size": 2688,
    "vocab_size": 131072,
    "experts": 128,
    "groups": [{"layers": "0-22", "state": {"kind": "mamba", "conv_values": 18432, "ssm_values": 524288}}],
}
UNKNOWN = Model(unknown_reason="it is not told")


def plan(changes=None, **facts):
    return support.planned("vllm", changes, **facts)


def command(words, changes=None, **facts):
    """A command's own flags, passed through as they were written."""
    return plan({ARGS: words.split() if isinstance(words, str) else words, **(changes or {})}, **facts)


def with_companions(planned, config):
    """Planned anew, now that each draft or adapter has this config.json."""
    request = planned.decision.request
    known = {
        files: replace(request.companions[key], model=describe_config(config), problem=None)
        for key, files in request.options.companions.items()
    }
    return make_plan(planned.profile, VLLM, replace(planned.facts, companions=known))


def machine(description, **fields):
    return Machine(tuple(replace(gpu, **fields) for gpu in named_machine(description).gpus))


def errors(planned):
    return support.codes(planned, "error")


def warnings(planned):
    return support.codes(planned, "warning")


def repaired(planned, steps=8):
    """Apply each first error's `set` in turn, as a user would."""
    for _ in range(steps):
        fixable = next((error for error in planned.errors if error.set), None)
        if fixable is None:
            return planned
        planned = make_plan(planned.profile.with_changes(fixable.set), VLLM, planned.facts)
    raise AssertionError(f"the fixes do not end: {planned.errors}")


@cache
def recorded_model(name):
    return support.recorded_model({"Llama-3.1-8B": "Meta-Llama-3.1-8B"}.get(name, name))


def pool_blocks(planned):
    request = planned.decision.request
    layout = layout_of(resolve(request, planned.settings.k, planned.settings.v))
    return planned.memory.kv_bytes // layout.block_bytes
