"""`kv_cache.offload: auto` is the engine's own default, within the RAM that is left."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvserve.core.engines import BACKENDS
from kvserve.core.units import GIB, MIB
from kvserve.hardware.catalogue import named_machine
from tests.support import codes, few_then_all, flag_value, planned


def host(gpu, free):
    return replace(named_machine(gpu), ram_bytes=64 * GIB, free_ram_bytes=free)


def cache_ram(changes=None, **facts):
    return flag_value(planned("llamacpp", changes, **facts), "--cache-ram")


@pytest.mark.parametrize("gpu", ["h100", host("h100", 60 * GIB), host("none", 60 * GIB)])
def test_llama_server_keeps_its_usual_prompt_cache(gpu):
    plan = planned("llamacpp", gpu=gpu)
    assert flag_value(plan, "--cache-ram") == "8192"
    assert plan.as_json()["settings"]["offload_bytes"] == 8 * GIB
    assert "offload-lowered" not in codes(plan)


@pytest.mark.parametrize(("size", "mib"), [(0, "0"), ("0", "0"), ("12GiB", "12288"), ("Auto", "3072")])
def test_only_auto_gives_way_to_the_free_ram(size, mib):
    assert cache_ram({"kv_cache.offload": size}, gpu=host("h100", 5 * GIB)) == mib


def test_what_the_model_takes_of_the_ram_comes_first():
    sizes = {gpu: int(cache_ram(gpu=host(gpu, 24 * GIB))) for gpu in ("h100", "none", "apple:64GiB")}
    assert sizes["h100"] == 8192
    assert 0 < sizes["none"] < 4096
    assert 0 < sizes["apple:64GiB"] < 4096
    assert int(cache_ram({"gpu_layers": 2}, gpu=host("h100", 24 * GIB))) < 8192


@pytest.mark.parametrize("examples", few_then_all(10, 100))
def test_auto_changes_no_verdict_and_stays_within_the_free_ram(examples):
    @settings(max_examples=examples)
    @given(
        st.sampled_from(["h100", "rtx3060", "none", "apple:64GiB"]),
        st.integers(0, 64 * 1024),
        st.sampled_from([{}, {"context": "max"}, {"context": 4096, "gpu_layers": 10}]),
    )
    def check(gpu, free_mib, changes):
        machine = host(gpu, free_mib * MIB)
        auto = planned("llamacpp", changes, gpu=machine)
        without = planned("llamacpp", changes | {"kv_cache.offload": 0}, gpu=machine)
        size = int(flag_value(auto, "--cache-ram")) * MIB
        assert [found for found in auto.findings if found.code != "offload-lowered"] == list(without.findings)
        assert (auto.settings.context, auto.max_context) == (without.settings.context, without.max_context)
        assert ("offload-lowered" in codes(auto, "info")) == (size < 8 * GIB)
        taken = without.memory.required.likely if gpu == "none" else without.memory.host_bytes
        assert size == 0 or size + taken <= machine.free_ram_bytes

    check()


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "llamacpp"])
def test_the_other_engines_offload_nothing_unasked(backend):
    auto, without = planned(backend), planned(backend, {"kv_cache.offload": 0})
    assert (auto.launch, auto.findings) == (without.launch, without.findings)
    assert auto.settings.offload_bytes == 0
    assert planned(backend, {"kv_cache.offload": "70GB"}).settings.offload_bytes == 70 * 10**9


@pytest.mark.parametrize(
    ("changes", "version", "written", "size"),
    [
        ({}, "b6402", None, 0),
        ({"kv_cache.prefix_caching": False}, "b9222", "0", 0),
        ({"backends.llamacpp.args": ["-cram", "-1"]}, "b9222", None, None),
        ({"backends.llamacpp.args": ["-cram", "0"]}, "b9222", None, 0),
    ],
)
def test_auto_is_silent_where_it_has_nothing_to_decide(changes, version, written, size):
    plan = planned("llamacpp", changes, version=version, gpu=host("h100", 2 * GIB))
    assert (flag_value(plan, "--cache-ram"), plan.settings.offload_bytes) == (written, size)
    assert not [found for found in plan.findings if found.field == "kv_cache.offload"]
