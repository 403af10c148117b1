"""`tune --replay` on the real vLLM and SGLang, on a CPU."""

import json

import pytest

from tests.engines.cpu import cpu_changes
from tests.engines.test_real_engines import typed
from tests.supervise.harness import write_profile
from tests.support import kvserve
from tests.tune.made_up import conversations, write_lines

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3600)]
# SmolLM2 keeps 23,040 bytes for a token. The cache holds a few requests, so that it evicts and preempts.
KEYS = {"gpus": "none", "context": 384, "kv_cache": {"size": 768 * 23040}, "health": {}}


@pytest.mark.parametrize(("backend", "clients"), [("vllm", 4), ("sglang", 1)])
def test_the_replay_agrees_with_the_prediction(backend, clients, smollm2, tmp_path):
    trace = write_lines(tmp_path / "trace.jsonl", conversations(5, 30, 32, longest=330, outputs=(1, 2, 12)))
    changes = [f"--set={key}={typed(value)}" for key, value in cpu_changes(backend, tmp_path).items()]
    profile = write_profile(tmp_path, KEYS | {"model": str(smollm2)})
    result = kvserve("tune", profile, *changes, "--trace", trace, "--replay", "--clients", clients, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    run = report["replay"]
    assert 0.1 < run["hit_rate"] < report["best_hit_rate"] - 0.05
    assert run["predicted_hit_rate"] == pytest.approx(run["hit_rate"], abs=0.02)
    assert run["predicted_preemptions"] == pytest.approx(run["preemptions"], abs=2)
