"""Over random profiles, GPUs, models and releases: no crash, and following the fixes leads to a pass."""

import json
import os
import random
from dataclasses import replace

import pytest

from kvserve import load_profile
from kvserve.backends import get_backend
from kvserve.cli.rulebook import rules_by_code
from kvserve.core.engines import BACKENDS
from kvserve.core.names import NOMINAL_BITS
from kvserve.hardware.catalogue import CARDS, named_machine
from kvserve.planning.planner import make_plan
from tests.support import facts_for, few_then_all

SEEDS = int(os.environ.get("KVSERVE_TEST_SEEDS", "150"))
RELEASES = {
    "vllm": ["0.10.2", *(f"0.{minor}.0" for minor in range(13, 38))],
    "sglang": ["0.5.3", *(f"0.5.{patch}" for patch in range(9, 24)), "1.0.1", "1.0.1", "1.1.0"],
    "llamacpp": [
        "b5000",
        "b5649",
        "b6191",
        "b6402",
        "b6999",
        "b7700",
        "b8646",
        "b9222",
        "b10819",
        "0.5.0",
        "1.0.0",
    ],
    "llamacpp-python": ["0.2.90", "0.3.8", "0.3.23", "0.3.35", "0.3.38"],
}
TYPES = ["auto", *["16bit", "8bit", "4bit", "fp8", "q8_0", "q4_0"] * 4, *NOMINAL_BITS]
KEYS = {
    "context": ["auto", "max", "model", 1, 1000, "8k", "32k", "128k", "2m"],
    "concurrency": [1, 2, 7, 64],
    "max_requests": [1, 4, 256],
    "memory_fraction": [0.05, 0.5, 0.9, 0.97, 1],
    "flash_attention": ["on", "off"],
    "chunked_prefill": ["off", 100, 512, 4096],
    "kv_cache.precision": TYPES,
    "kv_cache.k": TYPES,
    "kv_cache.v": TYPES,
    "kv_cache.prefix_caching": [True, False],
    "kv_cache.size": ["needed", "64MiB", "4GiB", "900GiB"],
    "kv_cache.block_size": [1, 8, 16, 24, 32, 64, 128],
    "kv_cache.skip_layers": ["sliding_window", [0, 1], [999]],
    "kv_cache.scales": ["calculate", "scales.json"],
    "kv_cache.offload": ["1GiB", "500GiB"],
    "kv_cache.full_window": [True],
    "kv_cache.overflow": ["shift"],
    "kv_cache.keep_tokens": [0, 100_000],
    "model.rope_scaling.factor": [2, 4],
    "gpus": [[0], [1], [0, 1], "none"],
    "gpu_layers": [0, 5, 500],
    "parallel.tensor": [2, 3, 8],
    "parallel.pipeline": [2, 3],
    "parallel.nodes": [2],
    "server.api_key_env": ["MY_KEY"],
}
SMALL = {"layers": 8, "attention_heads": 8, "head_dim": 64, "weights": "1GiB"}
SMALL_DRAFT = {"model": {"gguf": "/models/small.gguf", "shape": SMALL}}
FEATURES = {
    "speculation": [
        {"method": "mtp"},
        {"method": "ngram", "tokens": 4},
        {"method": "eagle3", "model": "a/head"},
        {"model": "a/small"},
    ],
    "model.vision": ["on", "off"],
    "model.adapters": [{"sql": "a/sql"}],
    "parallel.data": [1, 2],
    "parallel.expert": [True],
    "parallel.context": [1, 2],
}
ENGINE_KEYS = {
    "vllm": {
        "attention_backend": ["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLASHMLA", "TRITON_MLA", "novel"],
        "args": [
            "--enforce-eager",
            "--dtype half",
            "--max-model-len 64k",
            "-tp 2",
            "--swap-space 4",
            "--block-size 8",
            "--enable-lora --max-loras 8 --max-lora-rank 256",
            "--enable-lora --max-lora-rank 48",
            "--cpu-offload-gb 4",
            "--offload-group-size 4",
            "--dtype nope",
            "-dp 2 -dcp 2",
            "--speculative-config.method ngram",
            ["--speculative-config", '{"method": "dflash", "model": "a/head", "num_speculative_tokens": 7}'],
        ],
        **FEATURES,
    },
    "sglang": {
        "attention_backend": ["fa3", "fa4", "flashinfer", "triton", "trtllm_mha", "trtllm_mla", "novel"],
        "args": [
            "--mem-fraction-static 0.1",
            "--max-total-tokens 100",
            "--tp 2",
            "--disable-cuda-graph",
            "--tp 8 --attn-dp-size 2",
            "--enable-lora --max-lora-rank 64 --lora-target-modules all",
            "--quantization fp8",
            "--cpu-offload-gb 4",
            "--speculative-algorithm NEXTN --speculative-eagle-topk 4",
        ],
        **FEATURES,
    },
    "llamacpp": {
        "args": [
            *("-c 65536 -np 4", "-fa", "-fa off", "-nkvo", "--no-mmap", "-ctv q4_0", "-ub 2048", "-ncmoe 9"),
            *("-cmoe", "-ot exps=CUDA1", "-sm tensor", "--draft-max 8", "--spec-type draft-mtp -ctkd q8_0"),
        ],
        "cpu_experts": ["auto", "auto", "all", 7],
        "gpu_layers": ["auto"],
        "speculation": [
            {"method": "mtp"},
            {"method": "ngram", "tokens": 4},
            {"method": "eagle3"},
            SMALL_DRAFT,
        ],
        "model.vision": ["on", "off", "/models/mmproj.gguf"],
    },
    "llamacpp-python": {
        "args": ["--type_k 4", "--n_ctx 999999", "--flash_attn false", "--logits_all true"],
        "gpu_layers": ["auto"],
        "speculation": [{"method": "mtp"}, {"method": "ngram"}],
        "model.adapters": [{"sql": "/sql.gguf"}, {"sql": "/sql.gguf", "law": "/law.gguf"}],
    },
}
STATE = {"kind": "gated-delta", "conv_values": 30720, "ssm_values": 786432, "ssm_dtype": "f32"}
STRUCTURES = [
    {},
    {},
    {"sinks": True, "groups": [{"layers": "0-14/2", "sliding_window": 128}]},
    {"groups": [{"layers": "0-11", "sliding_window": 1024}, {"layers": "12-15", "head_dim": 512}]},
    {"groups": [{"layers": "0-11", "attention_chunk": 8192}]},
    {"groups": [{"layers": "0-11", "state": STATE}]},
    {"kv_lora_rank": 512},
    {"kv_lora_rank": 512, "index_head_dim": 128},
]
CHECKPOINTS = [
    {},
    {},
    {"dtype": "f16", "quantization": "awq", "weight_type": "int4"},
    {"quantization": "modelopt", "weight_type": "fp8", "checkpoint_kv": "fp8"},
]


def random_plan(backend, seed):
    chance = random.Random(f"{backend} {seed}")
    shape = {"layers": chance.choice([16, 32]), "attention_heads": chance.choice([16, 24, 64]), "kv_heads": 8}
    shape |= {
        "head_dim": chance.choice([64, 80, 128, 128, 256]),
        "max_context": chance.choice([8192, 131072]),
    }
    shape |= {"weights": chance.choice(["1GiB", "6GiB", "15GiB", "60GiB", None])}
    shape |= chance.choice([{}, {"hidden_size": 4096, "ffn_size": 14336, "vocab_size": 128256}])
    shape |= chance.choice(STRUCTURES) | chance.choice(CHECKPOINTS)
    shape |= {"experts": chance.choice([0, 64])} if "llama" in backend else {}
    changes = {key: chance.choice(values) for key, values in KEYS.items() if chance.random() < 0.2}
    own = ENGINE_KEYS[backend].items()
    changes |= {
        f"backends.{backend}.{key}": chance.choice(values) for key, values in own if chance.random() < 0.3
    }
    keys = (card.keys.split()[0] + ("" if card.nominal_mib else ":96G") for card in CARDS)
    names = [f"{chance.choice([1, 1, 2, 8])}x{key}" for key in keys]
    machine = named_machine(chance.choice([*names, "none", "apple:32G", "amd", "rtx4090+t4"]))
    if chance.random() < 0.5:
        share = chance.choice([1, 1, 0.6])
        gpus = tuple(
            replace(gpu, free_bytes=gpu.free_bytes and int(gpu.free_bytes * share)) for gpu in machine.gpus
        )
        machine = replace(machine, gpus=gpus, ram_bytes=2**37, free_ram_bytes=2**36)
    profile = load_profile({"model": {"hf": "a/b", "gguf": "/models/m.gguf", "shape": shape}}, changes)
    facts = facts_for(profile, backend, gpu=machine, version=chance.choice(RELEASES[backend]))
    return make_plan(profile, get_backend(backend), facts)


def modest_profiles_pass(plan):
    """Whether any profile at all passes for this model, machine and release."""
    model = plan.profile.as_tree(plan.backend.name)["model"]
    model = {key: value for key, value in model.items() if key in ("hf", "gguf", "shape")}
    splits = [{"parallel.tensor": tensor} for tensor in (1, 2, 8)]
    if plan.backend.splits_by_layer:
        splits = [{}, {"cpu_experts": "auto"}, {"gpu_layers": "auto"}]
    for split in splits:
        for fraction in (None, 0.5, 0.95):
            for precision in ("16bit", "8bit"):
                keys = {
                    **split,
                    "memory_fraction": fraction,
                    "kv_cache.precision": precision,
                }
                modest = load_profile({"model": model, "context": 2048}, keys)
                if make_plan(modest, plan.backend, plan.facts, thorough=False).ok:
                    return True
    return False


def follow_fixes(plan):
    trail = []
    while not plan.ok:
        assert {finding.code for finding in plan.findings} <= set(rules_by_code())
        assert all(error.fix for error in plan.errors), plan.errors
        json.dumps([plan.as_json(), plan.launch.as_json()], allow_nan=False)
        fixable = [error for error in plan.errors if error.set]
        if not fixable:
            assert not modest_profiles_pass(plan), (trail, plan.errors)
            return "hopeless"
        trail.append((fixable[0].code, fixable[0].set))
        if fixable[0].code == "does-not-fit" and fixable[0].fix.startswith("It fits with"):
            changed = make_plan(
                plan.profile.with_changes(fixable[0].set), plan.backend, plan.facts, thorough=False
            )
            assert changed.memory.fits, trail
        assert len(trail) <= 20, trail
        plan = make_plan(plan.profile.with_changes(fixable[0].set), plan.backend, plan.facts)
    json.dumps([plan.as_json(), plan.launch.as_json()], allow_nan=False)
    return "repaired" if trail else "passed"


@pytest.mark.parametrize("seeds", few_then_all(5, SEEDS))
@pytest.mark.parametrize("backend", BACKENDS)
def test_following_the_fixes_reaches_a_pass(backend, seeds):
    outcomes = []
    for seed in range(seeds):
        try:
            outcomes.append(follow_fixes(random_plan(backend, seed)))
        except Exception as error:
            error.add_note(f"random_plan({backend!r}, {seed})")
            raise
    assert outcomes.count("repaired") > seeds / 5
    assert outcomes.count("passed") >= seeds // 25
