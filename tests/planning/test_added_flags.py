"""What kvserve adds to an engine's command, or keeps from it, costs nothing or is said."""

from dataclasses import replace

import pytest

from kvserve.backends import get_backend
from kvserve.core.engines import BACKENDS
from kvserve.hardware.machine import Machine
from kvserve.planning.planner import make_plan
from tests.support import LLAMA_8B, codes, planned

STATE = {"kind": "gated-delta", "conv_values": 24576, "ssm_values": 524288}
HYBRID = LLAMA_8B | {"groups": [{"layers": "0-23", "state": STATE}]}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_flag_that_no_key_asks_for_says_why(backend):
    assert not [row.name for row in get_backend(backend).table if not row.key and not row.note]


@pytest.mark.parametrize(
    ("backend", "gpu", "code", "as_bare"),
    [
        ("llamacpp", "h100", "llamacpp-one-slot", {"max_requests": 4}),
        ("llamacpp", "h100", "llamacpp-one-slot", {"backends.llamacpp.args": ["-np", "1"]}),
        (
            "llamacpp-python",
            "h100",
            "llamacpp-logprobs-off",
            {"backends.llamacpp-python.args": ["--logits_all", "true"]},
        ),
        ("vllm", "none", "vllm-not-compiled", {"backends.vllm.args": ["--no-enforce-eager"]}),
    ],
)
def test_a_cost_is_said_until_the_profile_decides(backend, gpu, code, as_bare):
    assert code in codes(planned(backend, gpu=gpu), "info")
    assert code not in codes(planned(backend, as_bare, gpu=gpu))


def test_a_build_that_has_one_slot_itself_gets_no_remark():
    assert "llamacpp-one-slot" not in codes(planned("llamacpp", version="b6402"))


@pytest.mark.parametrize(
    ("changes", "shape", "is_forced"),
    [({}, LLAMA_8B, False), ({"kv_cache.prefix_caching": True}, LLAMA_8B, True), ({}, HYBRID, True)],
)
def test_vllm_judges_for_itself_whether_a_model_can_reuse_prefixes(changes, shape, is_forced):
    argv = planned("vllm", changes, shape=shape).launch.argv
    assert [word for word in argv if "prefix-caching" in word] == ["--enable-prefix-caching"] * is_forced


@pytest.mark.parametrize(("version", "is_added"), [("0.20.2", True), ("0.28.0", False)])
def test_reuse_that_a_bare_vllm_leaves_off_comes_with_the_way_back(version, is_added):
    findings = planned("vllm", shape=HYBRID, version=version).findings
    (found,) = (each for each in findings if each.code == "vllm-recurrent-prefix-caching")
    assert ("bare vLLM" in (found.fix or "")) == is_added


@pytest.mark.parametrize(
    ("backend", "key", "other"),
    [("llamacpp", "LLAMA_API_KEY", "LLAMA_ARG_THREADS"), ("llamacpp-python", "API_KEY", "N_THREADS")],
)
def test_a_withheld_api_key_is_a_warning_whose_fix_restores_it(backend, key, other):
    first = planned(backend, gpu=Machine(is_local=True))

    def inheriting(name, changes=None):
        facts = replace(first.facts, environment=frozenset({name}))
        plan = make_plan(first.profile.with_changes(changes or {}), first.backend, facts)
        return plan, [found for found in plan.findings if found.code == "llamacpp-outside-settings-ignored"]

    _, (harmless,) = inheriting(other)
    _, (warning,) = inheriting(key)
    assert (harmless.severity, warning.severity) == ("info", "warning")
    fixed, left = inheriting(key, warning.set)
    assert (fixed.launch.env_from, left) == ({key: key}, [])
