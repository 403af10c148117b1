"""Where weights and cache go, and what must fit."""

import random
from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.backends.llamacpp.memory import predict_devices
from kvserve.core.releases import release
from kvserve.core.units import GIB, MIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.model.description import Model, Weights
from kvserve.model.gguf import describe_gguf
from kvserve.model.local import read_gguf
from kvserve.planning.planner import make_plan
from kvserve.profile.loading import load_profile
from tests import support
from tests.support import LLAMA_8B, codes, planned
from tests.tiny_models import sparse_32b

LONG = {"context": "32k"}


@pytest.fixture(scope="module")
def qwen32b(tmp_path_factory):
    return read_gguf(sparse_32b(tmp_path_factory.mktemp("sparse")))[0]


def host(gibibytes):
    return Machine(ram_bytes=gibibytes * GIB, free_ram_bytes=gibibytes * GIB)


def devices(plan):
    return predict_devices(plan.decision.resolved, plan.settings)


@pytest.mark.parametrize(("changes", "fits"), [({}, True), ({"kv_cache.precision": "f16"}, False)])
def test_the_shipped_32b_profile_is_judged_from_its_shape(changes, fits):
    profile = load_profile(support.ROOT / "profiles/qwen32b-24gb.yaml", changes)
    plan = make_plan(profile, get_backend("llamacpp"), support.facts_for(profile, "llamacpp", gpu="rtx4090"))
    assert plan.memory.fits is fits
    assert plan.memory.weights.low <= 18508 * MIB <= plan.memory.weights.high


@pytest.mark.slow
def test_partial_offload_is_as_measured(qwen32b):
    memory = planned("llamacpp", LONG | {"gpu_layers": 54}, model=qwen32b).memory
    assert memory.weights.likely / MIB == pytest.approx(15305.59, abs=0.1)
    assert memory.kv_bytes == 6784 * MIB
    assert memory.host_bytes / MIB == pytest.approx(3620.42 + 1408, abs=0.1)


@pytest.mark.slow
def test_layers_are_divided_by_free_memory_and_the_fullest_gpu_is_reported(qwen32b):
    small, large = named_machine("rtx3060").gpus[0], named_machine("rtx3090").gpus[0]
    machine = Machine((small, replace(large, handle="1")))
    plan = planned("llamacpp", LONG, model=qwen32b, gpu=machine)
    each = devices(plan)
    assert sum(device.kv_bytes for device in each) == 8192 * MIB
    assert sum(device.weights.likely for device in each) / MIB == pytest.approx(18508.35, abs=0.1)
    assert each[0].kv_bytes / each[1].kv_bytes == pytest.approx(0.5, abs=0.05)
    assert plan.memory.fits
    even = planned("llamacpp", LONG | {"backends.llamacpp.args": ["-ts", "1,1"]}, model=qwen32b, gpu=machine)
    assert (even.memory.fits, even.memory.budget_bytes) == (False, small.free_bytes)


def test_two_equal_gpus_split_the_cache_as_in_a_public_log():
    shape = {"layers": 94, "attention_heads": 64, "kv_heads": 4, "head_dim": 128}
    plan = planned("llamacpp", {"context": "16k", "kv_cache.precision": "q8_0"}, shape=shape, gpu="2xrtx3090")
    assert [device.kv_bytes / MIB for device in devices(plan)] == [816, 782]


@pytest.mark.parametrize(
    ("changes", "gpu", "fits"),
    [({}, "rtx4090", False), ({}, "2xrtx4090", None), ({"gpu_layers": 10}, "rtx4090", None)],
)
def test_a_model_with_unknown_layers_is_refused_only_for_its_weights(changes, gpu, fits):
    assert planned("llamacpp", changes, model=Model(weights=Weights(36 * GIB)), gpu=gpu).memory.fits is fits


@pytest.mark.parametrize(
    ("ram", "experts", "fits"), [(32, 0, True), (16, 0, False), (16, 64, None), (3, 64, False)]
)
def test_a_cpu_run_must_fit_in_ram_but_for_mapped_experts(ram, experts, fits):
    assert planned("llamacpp", LONG, shape=LLAMA_8B | {"experts": experts}, gpu=host(ram)).memory.fits is fits


def test_a_cpu_only_build_is_planned_for_host_ram():
    engine = replace(get_backend("llamacpp").assume(release("b9222")), accelerator="cpu")
    machine = replace(host(64), gpus=named_machine("rtx3060").gpus)
    memory = planned("llamacpp", LONG, engine=engine, gpu=machine).memory
    assert (memory.budget_bytes, memory.fits) == (64 * GIB, True)


def test_the_fraction_is_the_budget():
    plan = planned("llamacpp", LONG | {"memory_fraction": 0.2})
    assert plan.memory.budget_bytes == int(0.2 * plan.decision.request.gpus[0].total_bytes)
    assert "does-not-fit" in codes(plan, "error")


def test_the_cache_size_limits_the_context():
    assert planned("llamacpp", {"context": "max", "kv_cache.size": "2GiB"}).settings.context == 16384
    short = planned("llamacpp", LONG | {"kv_cache.size": "2GiB"})
    assert (codes(short, "error"), short.memory.capacity_tokens) == (["cache-size-too-small"], 16384)
    assert planned("llamacpp", LONG | {"kv_cache.size": "needed"}).memory.kv_bytes == 4 * GIB


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["llamacpp", "llamacpp-python"])
def test_needed_memory_never_shrinks_as_the_context_grows(backend):
    pick = random.Random(4)
    shape = LLAMA_8B | {"family": "gemma3", "groups": [{"layers": "0-30/2", "sliding_window": 1024}]}
    for _ in range(20):
        changes = {"concurrency": pick.randint(1, 5), "flash_attention": pick.choice(["on", "off"])}
        plan = planned(backend, changes, shape=shape, gpu=pick.choice(["t4", "2xh100", "none"]))
        contexts = sorted(pick.sample(range(1, 40000), 20))
        spans = [
            plan.backend.memory(plan.decision.resolved, replace(plan.settings, context=each)).required
            for each in contexts
        ]
        assert all(span.low <= span.likely <= span.high for span in spans)
        assert [span.low for span in spans] == sorted(span.low for span in spans)


def described(architecture, **keys):
    usual = {"block_count": 8, "embedding_length": 256, "attention.head_count": 4}
    metadata = {f"{architecture}.{key.replace('__', '.')}": value for key, value in (usual | keys).items()}
    return describe_gguf([{"metadata": metadata | {"general.architecture": architecture}, "part_bytes": {}}])


@pytest.mark.parametrize(
    ("architecture", "given", "windows"),
    [
        ("phi3", 512, [None] * 8),
        ("gemma2", None, [4096, None] * 4),
        ("gemma3", None, [None] * 8),
        ("llama4", 512, [8192, 8192, 8192, None] * 2),
        ("llama4", 0, [None] * 8),
        ("cohere2moe", 512, [None, 512, 512, 512] * 2),
        ("exaone4", 512, [None] * 8),
        ("gemma4", 512, []),
    ],
)
def test_windows_follow_the_engines_code(architecture, given, windows):
    model = described(architecture, **({} if given is None else {"attention__sliding_window": given}))
    assert [layer.attention.window for layer in model.layers] == windows
    assert bool(model.unknown_reason) == (not windows)
