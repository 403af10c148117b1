"""Plans that rest on SGLang's own answer. The expected figures come from other runs of the engine."""

import json
from dataclasses import replace

import pytest

from kvserve.backends.contract.asking import Ended, ProbeError, Question, Refusal
from kvserve.backends.sglang.answer import Sizes
from kvserve.backends.sglang.ask import ASKER
from kvserve.backends.sglang.layout import layout_of
from kvserve.backends.sglang.memory import size_up
from kvserve.core.plain import from_plain
from kvserve.core.units import GIB
from kvserve.model.description import Weights
from tests import corpus
from tests.sglang import asking
from tests.sglang.asking import ARGS, KINDS, ROWS, ask, installed, plan_of, plan_of_kind, with_answer
from tests.support import flag_value, reference

RECORDED = {row["kind"]: row["answer"] for row in corpus.recorded_rows("sglang/asked.jsonl")}


@pytest.fixture
def unknown(monkeypatch):
    asking.as_recorded(monkeypatch)
    asking.forget_families(monkeypatch)


def replayed(kind, folder, changes=None):
    return with_answer(plan_of_kind(kind, folder), from_plain(Sizes, RECORDED[kind]), changes)


def assert_as_recorded(kind, plan):
    row = ROWS[KINDS[kind]]
    assert not plan.decision.request.model.layers
    assert (plan.memory.capacity_tokens, plan.settings.attention_backend) == (row["tokens"], row["backend"])
    assert (plan.verdict, plan.memory.basis) == ("yes", "engine")


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_architecture_gets_the_engines_capacity(kind, unknown, tmp_path):
    assert_as_recorded(kind, replayed(kind, tmp_path))


@pytest.mark.parametrize("kind", ["dense", "sliding", "short convolutions", "Mamba beside attention"])
def test_an_answer_holds_at_budgets_that_were_not_asked(kind, tmp_path, monkeypatch):
    """The formulas know these families, and agree to the token once they have the engine's weights."""
    asking.as_recorded(monkeypatch)
    for fraction in ("0.4", "0.57", "0.93"):
        plan = replayed(kind, tmp_path, {ARGS: ["--mem-fraction-static", fraction]})
        run, context = plan.decision.resolved, plan.settings.context
        with monkeypatch.context() as patch:
            patch.setattr("kvserve.backends.sglang.memory.asked_layout", formula_layout)
            assert plan.memory.capacity_tokens == size_up(run, context).memory.capacity_tokens


def formula_layout(run, _answer, context):
    return layout_of(run, context)


@pytest.mark.parametrize("kind", ["dense", "sliding", "Mamba beside attention"])
def test_the_longest_context_is_what_the_pools_hold(kind, unknown, tmp_path):
    changes = {"context": "max", "concurrency": 32, ARGS: [], "memory_fraction": 0.4}
    plan = replayed(kind, tmp_path, changes)
    assert plan.verdict == "yes"
    assert 0.8 * plan.memory.capacity_tokens < 32 * plan.settings.context <= plan.memory.capacity_tokens
    assert not replayed(kind, tmp_path, changes | {"context": 2 * plan.settings.context}).ok


def test_a_cache_size_becomes_tokens_and_slots(unknown, tmp_path):
    plan = replayed("Mamba beside attention", tmp_path, {"kv_cache.size": "8GiB"})
    tokens, slots = (int(flag_value(plan, flag)) for flag in ("--max-total-tokens", "--max-mamba-cache-size"))
    pools = RECORDED["Mamba beside attention"]["pools"]
    assert tokens * pools["token"] + (slots + 1) * pools["state"] == pytest.approx(8 * GIB, rel=1e-4)


def test_an_answer_for_one_cache_type_is_not_used_for_another(unknown, tmp_path):
    said = RECORDED["dense"] | dict.fromkeys(("cache_type", "automatic_type"), "fp8_e4m3")
    plan = plan_of_kind("dense", tmp_path, {"kv_cache.precision": "16bit"})
    plan = with_answer(plan, from_plain(Sizes, said))
    assert (flag_value(plan, "--kv-cache-dtype"), plan.memory.capacity_tokens) == ("bf16", None)
    assert not ASKER.covers(plan.decision.request.answer, plan.decision)


def test_weights_far_below_the_files_are_not_believed(unknown, tmp_path):
    plan, answer = plan_of_kind("dense", tmp_path), from_plain(Sizes, RECORDED["dense"])
    known = plan.facts.model
    known = replace(known, model=replace(known.model, weights=Weights(2 * answer.weights)))
    plan = with_answer(replace(plan, facts=replace(plan.facts, model=known)), answer)
    assert plan.memory.weights.likely == pytest.approx(2 * answer.weights, rel=0.01)


def outcome_of(plan, folder, *replies):
    def run(argv, _env):
        run.asked = json.loads((folder / argv[-2]).read_text())
        (folder / argv[-1]).write_text("".join(f"{json.dumps(each)}\n" for each in replies))
        return Ended(1, "ImportError: no such name")

    (outcome,) = ASKER.ask(plan.facts.engine, [Question(plan.decision, plan.launch)], run, folder)
    return outcome, run.asked


def test_the_stages_give_the_fullest_weights_and_the_fewest_tokens(tmp_path):
    plan = plan_of_kind("dense", tmp_path, {"parallel.pipeline": 2, "server.api_key_env": "KEY"})
    first = RECORDED["dense"]
    second = first | {"weights": 1, "pools": first["pools"] | {"token": 10.0**6}}
    outcome, asked = outcome_of(plan, tmp_path, {"answer": first}, {"answer": second})
    assert (outcome.weights, outcome.pools.token) == (first["weights"], 10**6)
    assert [(each["stage"], "--config" in each["arguments"]) for each in asked] == [(0, False), (1, False)]


@pytest.mark.parametrize("replies", [[], ["rubbish"], [{"answer": {"weights": "many"}}]])
def test_a_broken_probe_is_no_refusal(replies, tmp_path):
    outcome, _ = outcome_of(plan_of_kind("dense", tmp_path), tmp_path, *replies)
    assert isinstance(outcome, ProbeError)


@pytest.mark.slow
def test_the_real_engine_answers_and_refuses(unknown, tmp_path):
    kinds = ("sliding", "short convolutions")
    plans = [plan_of_kind(kind, tmp_path, installed()) for kind in kinds]
    wrong = plan_of_kind("dense", tmp_path, installed() | {ARGS: ["--swa-full-tokens-ratio", "7"]})
    *said, refusal = ask([*plans, wrong])
    for kind, plan, answer in zip(kinds, plans, said, strict=True):
        assert isinstance(answer, Sizes), answer
        assert_as_recorded(kind, with_answer(plan, answer))
    assert isinstance(refusal, Refusal)
    assert "swa-full-tokens-ratio" in refusal.words


@pytest.mark.engines
def test_each_kind_of_cache_gets_the_real_engines_capacity(unknown, tmp_path):
    plans = [plan_of_kind(kind, tmp_path, installed()) for kind in KINDS]
    for kind, plan, answer in zip(KINDS, plans, ask(plans), strict=True):
        assert_as_recorded(kind, with_answer(plan, answer))


@pytest.mark.engines
def test_published_models_get_the_real_engines_capacity(unknown, tmp_path):
    folder = reference("engines/asking")
    rows = [json.loads(line) for line in (folder / "rows.jsonl").read_text().splitlines()]
    rows = [row for row in rows if row["engine"] == "sglang" and row["gpu"].endswith("h200")]
    plans = [
        plan_of(json.loads((folder / row["config"]).read_text()), tmp_path, installed() | row["profile"])
        for row in rows
    ]
    for row, plan, answer in zip(rows, plans, ask(plans), strict=True):
        # The recordings leave out that SGLang lengthens the RoPE table of a vision tower.
        lengthened = (answer.weights - row["engine_says"]["weights_bytes"]) / answer.pools.token
        expected = pytest.approx(row["engine_says"]["capacity_tokens"], abs=lengthened and lengthened + 1)
        assert with_answer(plan, answer).memory.capacity_tokens == expected, row["id"]
