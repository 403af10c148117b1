"""Render, import, render: the same command, on every engine and in every format."""

import random

import pytest

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from kvserve.export import formats
from kvserve.export.target import Target
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from tests.importing.support import imported, messages, profile_of
from tests.support import LLAMA_8B, facts_for, few_then_all

TEXTS = [
    "plain",
    "two words",
    "it's",
    'a "b"',
    "$HOME ${X} $(id) $$",
    "100% %X%",
    "a\nb ^\n",
    "`id` \\",
    "é\xa0#",
]
IMAGES = {
    "vllm": "vllm/vllm-openai:{}",
    "sglang": "lmsysorg/sglang:{}",
    "llamacpp": "example/llama.cpp:server-{}",
    "llamacpp-python": "example/llama-cpp-python:{}",
}
FORMATS = {
    "shell": lambda target: formats.as_command(target.plan, None, as_json=False),
    "json": lambda target: formats.as_command(target.plan, None, as_json=True),
    "docker": lambda target: formats.as_docker(target, None, compose=False),
    "compose": lambda target: formats.as_docker(target, None, compose=True),
    "k8s": lambda target: formats.as_kubernetes(target, 1, None),
}
CHOICES = {
    "context": [2048, 10000, "32k", "auto", "max", "model"],
    "concurrency": [1, 2, 3],
    "max_requests": [1, 4, 64],
    "memory_fraction": [0.5, 0.85, 0.925],
    "flash_attention": ["auto", "on", "off"],
    "chunked_prefill": ["auto", "off", 512, 4096],
    "kv_cache.precision": ["16bit", "8bit", "4bit", "auto", "f16", "bf16", "fp8_e5m2", "q5_1"],
    "kv_cache.v": ["q4_0", "f16"],
    "kv_cache.prefix_caching": [True, False],
    "kv_cache.size": ["8GiB", "1500MB", "needed"],
    "kv_cache.block_size": [16, 64],
    "kv_cache.skip_layers": [["sliding_window"], [0, 31]],
    "kv_cache.scales": ["calculate", "/data/scales.json"],
    "kv_cache.offload": [0, "16GiB", "1500MB"],
    "kv_cache.full_window": [True],
    "kv_cache.overflow": ["shift"],
    "kv_cache.keep_tokens": [0, 16],
    "gpus": [[1], [1, 0]],
    "gpu_layers": [0, 20, "all"],
    "parallel.tensor": [2],
    "parallel.pipeline": [2],
    "server.host": ["0.0.0.0", "192.0.2.7", "::1"],
    "server.port": [8080, 30000],
    "server.api_key_env": ["MY_KEY"],
    "model.served_name": TEXTS[:6],
    "model.revision": ["v2"],
    "model.rope_scaling": [{"factor": 4}, {"type": "linear", "factor": 2}],
    "model.hf": ["/data/my model"],
    "model.gguf": ["/data/it's here/m.gguf", "org/repo-GGUF:Q8_0"],
}


def planned_for(profile, backend, version):
    profile = profile.with_changes({"model.shape": LLAMA_8B})
    facts = facts_for(profile, backend, gpu="4xh100", version=version)
    plan = make_plan(profile, get_backend(backend), facts, thorough=False)
    return Target(plan, IMAGES[backend].format(version))


def random_profile(backend, form, chance):
    changes = {key: chance.choice(values) for key, values in CHOICES.items() if chance.random() < 0.25}
    if form == "k8s":
        changes.pop("gpus", None)  # Kubernetes picks them
    text_flag = "--chat_format" if backend == "llamacpp-python" else "--chat-template"
    if chance.random() < 0.6:
        changes[f"backends.{backend}.args"] = [text_flag, chance.choice(TEXTS)]
    if chance.random() < 0.4:
        changes[f"backends.{backend}.env"] = {"GREETING": chance.choice(TEXTS)}
    model = {"hf": "org/model", "gguf": "/data/model.gguf"}
    return load_profile({"name": "trip", "backend": backend, "model": model}, changes), changes


@pytest.mark.parametrize("cases", few_then_all(1, 40))
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_import_renders_as_what_it_was_imported_from(backend, form, cases):
    chance = random.Random(f"{backend} {form}")
    for _ in range(cases):
        version = str(chance.choice(get_backend(backend).catalogue.releases))
        profile, changes = random_profile(backend, form, chance)
        first = FORMATS[form](planned_for(profile, backend, version)).write()
        result = imported(first, version=version)
        assert "not imported" not in messages(result)
        again = profile_of(result).with_changes({"name": "trip"})
        assert FORMATS[form](planned_for(again, backend, version)).write() == first, (version, changes)


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_leader_worker_set_is_one_server(backend):
    version = str(get_backend(backend).newest)
    split = {"tensor": 4, "pipeline": 2, "nodes": 2}
    profile = load_profile({"name": "trip", "backend": backend, "model": "org/model", "parallel": split})
    first = FORMATS["k8s"](planned_for(profile, backend, version)).write()
    assert FORMATS["k8s"](planned_for(profile_of(imported(first)), backend, version)).write() == first
