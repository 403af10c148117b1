"""Model families against SGLang 1.0's own pools, with each model built on a described GPU."""

from dataclasses import replace

import pytest

from kvserve.model.config import describe_config
from kvserve.model.description import Weights
from tests import corpus
from tests.support import planned

ROWS = {row["name"]: row for row in corpus.recorded_rows("sglang/architectures.jsonl")}


def plan_of(name, precision="auto"):
    row = ROWS[name]
    model = replace(describe_config(row["config"]), weights=Weights(row["weights_bytes"] * row["tensor"]))
    changes = {"context": 32768, "parallel.tensor": row["tensor"], "backends.sglang.args": row["args"]}
    return planned("sglang", changes | {"kv_cache.precision": precision}, gpu="8xh200", model=model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_the_capacity_is_the_engines_own(name):
    plan = plan_of(name)
    assert plan.memory.capacity_tokens == pytest.approx(ROWS[name]["tokens"], rel=0.025)
    assert plan.settings.attention_backend == ROWS[name]["backend"]


def test_a_compressed_cache_is_refused_in_16_bits_and_the_fix_is_fp8():
    (error,) = plan_of("DeepseekV4ForCausalLM", "16bit").errors
    assert not plan_of("DeepseekV4ForCausalLM", error.set["kv_cache.precision"]).errors
