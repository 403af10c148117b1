"""Whole profiles, against what each engine's own code answered for the same command line."""

import pytest

import kvserve
from kvserve.core.units import MIB
from tests.engines.stored_cases import CASES, profile_of, write_models

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


def plan_of(case, models):
    return kvserve.plan(profile_of(case, models), gpu=case["gpu"], engine_version=case["version"])


def cases_of(engine, *, starts=True):
    chosen = (name for name, case in CASES.items() if case["answer"]["ok"] is starts)
    return [name for name in chosen if name.startswith(f"{engine}/")]


@pytest.mark.parametrize("name", cases_of("llamacpp"))
def test_llamacpps_cache_and_weights(name, models):
    memory, answer = plan_of(CASES[name], models).as_json()["memory"], CASES[name]["answer"]
    assert memory["kv_bytes"] == pytest.approx(answer["kv_bytes"], abs=MIB)
    assert memory["weights_bytes"] == pytest.approx(answer["weights_bytes"], abs=128 * MIB)


@pytest.mark.parametrize("name", cases_of("vllm"))
def test_vllms_capacity_and_weights(name, models):
    plan, answer = plan_of(CASES[name], models), CASES[name]["answer"]
    assert plan.memory.capacity_tokens == pytest.approx(answer["capacity_tokens"], rel=0.005)
    weights = plan.as_json()["memory"]["weights_bytes"]
    assert weights == pytest.approx(answer["weights_bytes"], rel=0.08, abs=64 * MIB)
    # The engine was not asked whether the GPU has room.
    assert {error.code for error in plan.errors} <= {"memory-does-not-fit"}


@pytest.mark.parametrize("name", cases_of("vllm", starts=False))
def test_what_vllm_refuses_is_refused_or_avoided(name, models):
    plan, answer = plan_of(CASES[name], models), CASES[name]["answer"]
    if answer["step"] == "allocation" and not plan.errors:
        blocks = int(answer["error"].rpartition("(")[2].partition(")")[0])
        assert int(plan.launch.argv[plan.launch.argv.index("--max-num-seqs") + 1]) <= blocks
    else:
        assert plan.errors


@pytest.mark.parametrize("name", cases_of("sglang"))
def test_sglangs_capacity(name, models):
    """It follows from the memory that is left, and so from the estimate of the weights."""
    plan, answer = plan_of(CASES[name], models), CASES[name]["answer"]
    if answer["capacity_tokens"] < CASES[name]["profile"]["context"]:
        assert plan.errors
    else:
        assert plan.memory.capacity_tokens == pytest.approx(answer["capacity_tokens"], rel=0.025)
