from dataclasses import replace

import pytest

from kvserve.core.units import GIB, KIB, MIB
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.machine import Machine
from kvserve.model.description import Weights
from tests.sglang.retelling import BACKEND, model, plan_args
from tests.support import codes, flag_value, planned, recorded_model


def sglang(changes=None, **facts):
    return planned("sglang", changes, **facts)


@pytest.mark.parametrize(
    ("name", "gpu", "args", "tokens", "process_mib"),
    [
        ("llama-8b", "h100", "", 410_620, 70_486),
        ("llama-8b", "h100", "--disable-cuda-graph --kv-cache-dtype fp8_e4m3", 835_401, 70_944),
        ("deepseek-v2-lite", "h100", "--disable-cuda-graph --page-size 16", 1_261_440, 71_548),
    ],
)
def test_runs_of_0_5_16_with_the_automatic_fraction(name, gpu, args, tokens, process_mib):
    memory = plan_args(args, {"context": "model"}, gpu=gpu, version="0.5.16", model=model(name)).memory
    assert memory.capacity_tokens == pytest.approx(tokens, rel=0.005)
    assert memory.budget_bytes == pytest.approx(process_mib * MIB, rel=0.01)


def test_the_share_that_a_run_took_converts_back_to_its_fraction():
    share = 70_486 / 81_079
    plan = sglang({"memory_fraction": share, "context": "model"}, version="0.5.16")
    assert float(flag_value(plan, "--mem-fraction-static")) == pytest.approx(0.83, abs=0.005)


def test_the_conversion_counts_only_free_memory():
    (gpu,) = named_machine("h100").gpus
    busy = Machine((replace(gpu, free_bytes=40 * GIB),))
    memory = sglang({"memory_fraction": 0.9}, gpu=busy).memory
    assert memory.budget_bytes == 40 * GIB
    assert memory.weights.likely + memory.kv_bytes + memory.overhead.likely == pytest.approx(
        40 * GIB, rel=1e-4
    )


def test_no_fraction_is_written_unless_the_profile_has_one():
    assert flag_value(sglang(), "--mem-fraction-static") is None


def test_a_passed_fraction_stays_exact_and_sizes_the_pool():
    low, high = (plan_args(f"--mem-frac {fraction}") for fraction in (0.5, 0.6))
    assert "--mem-fraction-static" not in low.launch.argv
    assert high.memory.kv_bytes - low.memory.kv_bytes == pytest.approx(0.1 * (81_079 - 622) * MIB, rel=1e-3)


def test_a_fraction_that_leaves_no_room_for_graphs_does_not_fit():
    plan = plan_args("--mem-fraction-static 0.995", {"context": "32k"})
    assert plan.memory.fits is False
    assert "sglang-no-headroom" in codes(plan)
    assert plan_args("--mem-fraction-static 0.995 --max-total-tokens 40000").memory.fits


def test_the_pool_must_hold_context_times_concurrency():
    pool = sglang({"context": "32k"}).memory.capacity_tokens
    most = pool // (32 * KIB)
    assert [sglang({"context": "32k", "concurrency": n}).memory.fits for n in (most - 1, most + 1)] == [
        True,
        False,
    ]


def test_a_size_in_bytes_becomes_tokens():
    plan = sglang({"kv_cache.size": "4GiB", "context": "32k"})
    assert (flag_value(plan, "--max-total-tokens"), plan.memory.kv_bytes, plan.ok) == ("32768", 4 * GIB, True)
    assert codes(sglang({"kv_cache.size": "3GiB", "context": "32k"}), "error") == ["cache-size-too-small"]
    too_large = sglang({"kv_cache.size": "100GiB", "context": "32k"})
    assert (too_large.memory.fits, too_large.memory.capacity_tokens) == (False, 819_200)


def test_a_passed_cap_only_lowers_the_pool():
    assert plan_args("--max-total-tokens 40k").memory.capacity_tokens == 40_000
    above = plan_args("--max-total-tokens 9M")
    assert (above.memory.capacity_tokens, above.ok) == (sglang().memory.capacity_tokens, True)


@pytest.mark.parametrize(
    ("name", "gpu", "changes", "version", "expected"),
    [
        ("llama-8b", "h100", {}, None, 128 * KIB),
        ("llama-8b", "16xh100", {"parallel.tensor": 16}, None, 16 * KIB),
        ("llama-8b", "3xh100", {"parallel.pipeline": 3}, None, 11 * 4 * KIB),
        ("llama-8b", "b200", {"kv_cache.precision": "nvfp4"}, None, 36 * KIB),
        ("llama-8b", "rtx5090", {"kv_cache.precision": "nvfp4"}, None, 38 * KIB),
        ("llama-8b", "b200", {"kv_cache.precision": "mxfp8"}, None, 66 * KIB),
        ("deepseek-v3", "8xh200", {"parallel.tensor": 8}, None, 61 * 576 * 2),
        ("deepseek-v32", "h200", {}, None, 61 * (1152 + 132)),
        ("deepseek-v32", "h200", {"kv_cache.precision": "fp8"}, None, 61 * (656 + 132)),
        ("deepseek-v32", "b200", {"kv_cache.precision": "fp8"}, None, 61 * (576 + 132)),
        ("gpt-oss", "h100", {}, None, (12 + 0.8 * 12) * 2 * KIB),
        ("gpt-oss", "h100", {"kv_cache.full_window": True}, None, 24 * 2 * KIB),
        ("gpt-oss", "h100", {"kv_cache.prefix_caching": False, "max_requests": 8}, None, 12 * 2 * KIB),
        ("gemma3", "h100", {}, None, 48 * 8 * KIB),
        ("gemma3", "h100", {BACKEND: "triton"}, None, (8 + 0.8 * 40) * 8 * KIB),
        ("gemma3", "h100", {BACKEND: "triton"}, "0.5.23", 48 * 8 * KIB),
        ("qwen3.5", "h100", {}, None, 16 * 4 * KIB),
    ],
)
def test_bytes_per_token(name, gpu, changes, version, expected):
    plan = sglang(changes, gpu=gpu, model=model(name), version=version)
    assert plan.memory.bytes_per_token == pytest.approx(expected)


def test_recurrent_state_takes_its_share_of_the_pool():
    memory = sglang({"context": "32k"}, gpu="h200", model=model("qwen3.5")).memory
    assert memory.capacity_tokens * memory.bytes_per_token / memory.kv_bytes == pytest.approx(
        1 / 1.9, abs=0.005
    )


@pytest.mark.parametrize(
    ("changes", "version", "slots"),
    [({}, None, 10), ({}, "0.5.9", 6), ({"kv_cache.prefix_caching": False}, None, 2)],
)
def test_a_needed_size_limits_the_recurrent_states_too(changes, version, slots):
    changes = changes | {"context": "8k", "concurrency": 2, "kv_cache.size": "needed"}
    plan = sglang(changes, model=model("qwen3.5"), version=version)
    state = 48 * (2 * 3 * 10_240 + 4 * 48 * 128 * 128)
    assert flag_value(plan, "--max-mamba-cache-size") == str(slots)
    assert plan.memory.kv_bytes == plan.memory.capacity_tokens * 64 * KIB + (slots + 1) * state


def test_too_few_passed_states_do_not_fit():
    assert (
        plan_args("--max-mamba-cache-size 4", {"context": "8k"}, model=model("qwen3.5")).memory.fits is False
    )


def test_a_needed_size_keeps_the_sliding_pool_above_the_window():
    plan = sglang({"context": 512, "kv_cache.size": "needed"}, model=model("gemma4"))
    assert int(0.8 * plan.memory.capacity_tokens) > 1024 + 1


def test_the_cpu_is_checked_against_free_ram():
    host = Machine(ram_bytes=16 * GIB, free_ram_bytes=12 * GIB)
    assert sglang({"context": "4k"}, gpu=host, model=model("smollm2")).memory.fits is True
    assert sglang({"context": "4k"}, gpu=host).memory.fits is False
    assert sglang({"context": "4k"}, gpu="none").memory.fits is None


@pytest.mark.parametrize("name", ["llama-8b", "gemma4", "qwen3.5", "deepseek-v2-lite"])
@pytest.mark.parametrize("changes", [{}, {"memory_fraction": 0.9}, {"kv_cache.size": "needed"}])
def test_a_longer_context_never_fits_where_a_shorter_one_does_not(name, changes):
    described = model(name, weights=Weights(10 * GIB), max_context=2**20)
    plan = sglang(changes, gpu="rtx4090", model=described)
    request, kind = plan.decision.request, plan.settings.k
    resolved = plan.backend.resolve(request, kind, kind)
    settings = (plan.backend.settle(resolved, 2**power) for power in range(8, 21))
    ranks = [(True, None, False).index(plan.backend.memory(resolved, each).fits) for each in settings]
    assert ranks == sorted(ranks)
    assert (ranks[0], ranks[-1]) == (0, 2)


def test_the_prefill_cap_matters_only_with_chunking_off():
    def capacity(args, chunk):
        return plan_args(args, {"chunked_prefill": chunk}).memory.capacity_tokens

    capped = "--max-prefill-tokens 32768"
    assert capacity(capped, "auto") == capacity("", "auto")
    assert 0 < capacity(capped, "off") < capacity("", "off")


def test_the_pool_of_a_public_run_on_an_l4():
    qwen = replace(recorded_model("Qwen3-8B"), weights=Weights(16_381_470_720))
    plan = plan_args("--mem-fraction-static 0.85", {"context": "8k"}, gpu="l4", version="0.5.22", model=qwen)
    assert plan.memory.capacity_tokens == pytest.approx(24_094, rel=0.05)
