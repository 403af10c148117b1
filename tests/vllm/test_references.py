"""Predictions against vLLM's planner, its runs on real GPUs, and public logs."""

import pytest

from tests import support
from tests.accuracy import vllm as accuracy
from tests.corpus import recorded_rows
from tests.vllm.cases import errors, pool_blocks, repaired

CAUSES = {
    "Free memory on device": "vllm-fraction-above-free",
    "To serve at least one request": "does-not-fit",
    "No available memory": "does-not-fit",
    "greater than the derived max_model_len": "context-above-model",
    "Selected backend": "vllm-forced-backend",
    "The dtype of q": "vllm-e5m2-crashes",
    "AssertionError": "vllm-e5m2-crashes",
    "For FP8 input": "vllm-fp8-float16-model",
    "Tried to allocate 1.56 GiB": "vllm-memory-beyond-fraction",
    "Tried to allocate 474": "memory-tight",
}


@pytest.mark.parametrize("measure", [accuracy.capacity, accuracy.real_gpus, accuracy.public_logs])
def test_the_bar_holds(measure):
    row = measure()
    assert row.holds, row


@pytest.mark.slow
def test_blocks_and_backend_are_those_of_the_planner():
    for row in recorded_rows("vllm/capacity.jsonl"):
        if row.get("tokens"):
            plan = accuracy.plan_capacity(row)
            assert (plan.settings.block_size, pool_blocks(plan)) == (row["block_size"], row["num_blocks"]), (
                row
            )
            assert plan.settings.attention_backend in row["backends"], row
            # The planner takes both. But the first skips nothing, and the second crashed in a real run.
            expected = {"0,35": ["args-bad-value"], "fp8_e5m2": ["vllm-e5m2-crashes"]}
            assert errors(plan) == expected.get(row["args"].split()[-1], []), row


@pytest.mark.slow
def test_every_real_run_ends_as_predicted():
    for row in accuracy.gpu_runs():
        plan = accuracy.plan_run(row)
        if row["outcome"] == "exited":
            cause = next(code for text, code in CAUSES.items() if text in row["error"])
            assert cause in support.codes(plan), (row["id"], plan.findings)
            assert plan.verdict == ("unknown" if cause == "memory-tight" else "no"), row["id"]
            assert repaired(plan).ok, row["id"]
        else:
            assert plan.verdict == "yes", (row["id"], plan.findings)
        if row["attention_backend"]:
            assert plan.settings.attention_backend == row["attention_backend"], row["id"]
