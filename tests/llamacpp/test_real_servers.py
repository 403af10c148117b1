"""The check against the real llama-server and llama-cpp-python, on tiny models."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from kvserve.core.units import MIB
from tests.llamacpp import serving
from tests.llamacpp.serving import plan_here, run
from tests.support import codes
from tests.tiny_models import KINDS, tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", KINDS)
def test_check_passes_exactly_when_the_server_generates(kind, tmp_path):
    model = tiny_model(kind, tmp_path)
    first = plan_here(model)
    types = first.backend.cache_types(first.decision.request)
    plans = {}
    for k, v, fused in product(types, types, ("on", "off", "auto")):
        plan = plan_here(model, {"context": 256, "kv_cache.k": k, "kv_cache.v": v, "flash_attention": fused})
        assert (plan.settings.k, plan.settings.v) == (k, v)
        plans[k, v, fused] = plan
    # `auto` comes to the same command as `on` or `off`.
    by_command = {plan.launch.argv: plan for plan in plans.values()}
    with ThreadPoolExecutor(2) as pool:
        runs = dict(zip(by_command, pool.map(run, by_command.values()), strict=True))
    wrong = {case: codes(plan) for case, plan in plans.items() if plan.ok != runs[plan.launch.argv].generated}
    assert len(plans) >= 9 * 9 * 3
    assert not wrong


@pytest.mark.parametrize(("k", "v"), [("f16", "f16"), ("q8_0", "q8_0"), ("q8_0", "f16")])
def test_an_mla_cache_has_the_predicted_size(k, v, tmp_path):
    plan = plan_here(tiny_model("mla", tmp_path), {"context": 4096, "kv_cache.k": k, "kv_cache.v": v})
    ran = run(plan)
    assert ran.generated == plan.ok
    if plan.ok:
        assert ran.cache_mib == pytest.approx(plan.memory.kv_bytes / MIB, abs=0.02)


@pytest.mark.parametrize(
    ("changes", "slots", "each"),
    [
        ({"context": 1024}, 1, 1024),
        ({"context": 1000, "concurrency": 3}, 3, 1024),
        ({"context": 8192, "model.rope_scaling": {"type": "yarn", "factor": 2}}, 1, 8192),
        ({"context": 8192, "model.rope_scaling": {"type": "linear", "factor": 2}}, 1, 8192),
    ],
)
def test_each_request_gets_its_context(changes, slots, each, tmp_path):
    plan = plan_here(tiny_model("head80", tmp_path), changes)
    assert plan.ok
    with serving.started(plan) as (url, _):
        props = serving.client().get(f"{url}/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (slots, each)
    assert ("llamacpp-context-rounded" in codes(plan)) == (each != changes["context"])


@pytest.mark.parametrize(
    ("kind", "full_window"), [("dense", False), ("swa", False), ("swa", True), ("hybrid", False)]
)
def test_context_shift_is_refused_exactly_where_the_server_turns_it_off(kind, full_window, tmp_path):
    changes = {"context": 2048, "kv_cache.overflow": "shift", "kv_cache.full_window": full_window}
    plan = plan_here(tiny_model(kind, tmp_path), changes)
    asked = {"prompt": [5] * 2030, "n_predict": 40, "ignore_eos": True}
    with serving.started(plan) as (url, _):
        reply = serving.client().post(f"{url}/completion", json=asked).json()
    assert (reply.get("tokens_predicted") == 40) == ("llamacpp-cannot-shift" not in codes(plan, "error"))


def test_a_chunk_above_the_usual_batch_is_honoured(tmp_path):
    ran = run(plan_here(tiny_model("dense", tmp_path), {"context": 4096, "chunked_prefill": 3000}))
    assert re.search(r"n_ubatch += 3000", ran.log)


@pytest.mark.parametrize(
    ("backend", "variables"),
    [
        ("llamacpp", {"LLAMA_ARG_SWA_FULL": "1", "LLAMA_API_KEY": "stray", "LLAMA_ARG_BATCH": "x"}),
        ("llamacpp-python", {"PORT": "x", "CONFIG_FILE": "/absent", "API_KEY": "stray", "n_batch": "x"}),
    ],
)
def test_inherited_variables_do_not_reach_the_engine(backend, variables, monkeypatch, tmp_path):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    plan = plan_here(tiny_model("swa", tmp_path), {"context": 4096}, backend)
    ran = run(plan)
    assert ran.generated
    assert ran.cache_mib == pytest.approx(plan.memory.kv_bytes / MIB, abs=0.02)
    assert "llamacpp-outside-settings-ignored" in codes(plan)


@pytest.mark.parametrize(
    ("kind", "k", "v", "fused", "works"),
    [
        ("hybrid", "q8_0", "q4_0", "auto", True),
        ("dense", "f16", "q8_0", "off", False),
        ("head80", "q8_0", "f16", "on", False),
        ("head80", "fp8", "fp8", "auto", True),
        ("mla", "q8_0", "f16", "on", False),
        ("mla", "fp8", "fp8", "on", False),
    ],
)
def test_llama_cpp_python_does_as_checked(kind, k, v, fused, works, tmp_path):
    changes = {"context": 3000, "kv_cache.k": k, "kv_cache.v": v, "flash_attention": fused}
    plan = plan_here(tiny_model(kind, tmp_path), changes, "llamacpp-python")
    ran = run(plan)
    assert (plan.ok, ran.generated) == (works, works)
    if works:
        assert ran.cache_mib == pytest.approx(plan.memory.kv_bytes / MIB, abs=0.02)


def test_llama_cpp_python_takes_rope_scaling_and_a_large_chunk(tmp_path):
    changes = {"context": 8192, "model.rope_scaling": {"factor": 2}, "chunked_prefill": 1024}
    log = run(plan_here(tiny_model("head80", tmp_path), changes, "llamacpp-python")).log
    assert re.search(r"llama_context: freq_scale += 0.5\b", log)
    assert re.search(r"n_ubatch += 1024", log)
    assert re.search(r"n_ctx += 8192", log)
