"""Whole profiles, against what each engine's own code answered for the same command line."""

import json

import pytest
from gguf import GGMLQuantizationType

import kvserve
from kvserve.core.units import MIB
from tests import corpus
from tests.tiny_models import write_gguf

CASES = {case["id"]: case for case in corpus.recorded_rows("answers/cases.jsonl")}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for model in corpus.recorded_rows("answers/models.jsonl"):
        path = folder / model["name"]
        if "config" in model:
            path.mkdir()
            (path / "config.json").write_text(json.dumps(model["config"]))
            continue
        tensors = {
            name if layer is None else f"blk.{layer}.{name}": (shape, GGMLQuantizationType[kind])
            for name, shape, kind, layers in model["tensors"]
            for layer in layers or [None]
        }
        write_gguf(path, model["architecture"], model["keys"], tensors, model["vocabulary"])
    return folder


def plan_of(case, models):
    keys = json.loads(json.dumps(case["profile"]).replace("{models}", str(models)))
    keys["model"] = {"gguf" if case["model"].endswith(".gguf") else "hf": str(models / case["model"])}
    return kvserve.plan(kvserve.load_profile(keys), gpu=case["gpu"], engine_version=case["version"])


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
    assert plan.as_json()["memory"]["weights_bytes"] == pytest.approx(answer["weights_bytes"], rel=0.08)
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
