"""The asker on what llama.cpp 1.0 logged, which has caches that the installed build lacks."""

from dataclasses import replace

import pytest

from kvserve.backends.contract.asking import Ended, ProbeError, Question, Refusal
from kvserve.backends.llamacpp.ask import ASKER
from kvserve.model.local import read_gguf
from kvserve.planning.planner import decider
from tests import corpus, support
from tests.llamacpp.cache_kinds import KINDS, written

# The log is libllama's own, so it lacks the tool's table.
INDEXED = "v1.0.0-dev-libllama-no-alloc-glm-dsa.txt", "Host 567 132 40 \n"
ASKED = {"context": 4096, "concurrency": 2, "flash_attention": "on", "model.shape": None}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return read_gguf(written(KINDS["glm-dsa"], tmp_path_factory.mktemp("model")))[0]


def replayed(plan, name, table="", code=0):
    output = corpus.recorded(f"llamacpp/recordings/cli/{name}").read_text() + table
    engine = replace(plan.facts.engine, grammar=plan.backend.grammar(plan.facts.engine))
    (outcome,) = ASKER.ask(
        engine, [Question(plan.decision, plan.launch)], lambda *_: Ended(code, output), None
    )
    return outcome


def test_a_cache_that_no_layer_describes_is_counted_and_asked_again_for_another_context(model):
    plan = support.planned("llamacpp", ASKED, model=model.unsized("its row is out"))
    answer = replayed(plan, *INDEXED)
    request = replace(plan.decision.request, model=answer.describe(model), answer=answer)
    decide = decider(plan.backend, request, "f16", "f16")
    for context in (4096, 32768):
        known = support.planned("llamacpp", ASKED | {"context": context}, model=model)
        assert decide(context).memory.kv_bytes == known.memory.kv_bytes
        assert ASKER.covers(answer, decide(context)) is (context == 4096)


def test_such_a_cache_is_not_sized_for_a_shared_pool(model):
    changes = ASKED | {"concurrency": 1, "max_requests": 2}
    outcome = replayed(support.planned("llamacpp", changes, model=model.unsized("its row is out")), *INDEXED)
    assert isinstance(outcome, ProbeError)
    assert "share a pool" in str(outcome)


def test_a_refusal_is_read(model):
    plan = support.planned("llamacpp", ASKED, model=model)
    outcome = replayed(plan, "v1.0.0-dev-fit-params-mla-mixed-types.txt", code=1)
    assert outcome == Refusal("model does not support different K (q8_0) and V (q4_0) cache types")
