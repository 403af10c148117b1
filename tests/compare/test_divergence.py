import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvserve.backends.contract.sampler import Scored, Step
from kvserve.compare.divergence import interval_over, same_top_token, top_k_kl
from kvserve.compare.drift import Trace, follow, summarise
from kvserve.compare.results import Comparison, NoiseFloor, Outcome, Verdict
from kvserve.compare.verdict import judge
from tests.corpus import recorded

BASELINE, CONTROL = "f16/f16", "f16/f16 fa off"


def logs(**probabilities):
    return {token: math.log(probability) for token, probability in probabilities.items()}


def summarised(path):
    settings = json.loads(path.read_text())["settings"]
    traces = [Trace("", [], 0, [Step(next(iter(top)), top) for top in tops]) for tops in settings[BASELINE]]
    results = {}
    for name, followed in settings.items():
        results[name] = NoiseFloor() if name == CONTROL else Outcome(label=name, changes={}, started=True)
        summarise(traces, followed, results[name])
    return results


def test_kl_by_hand():
    # c and d are in one list each, so they join the rest: 0.2 against 0.35.
    expected = 0.5 * math.log(0.5 / 0.25) + 0.3 * math.log(0.3 / 0.4) + 0.2 * math.log(0.2 / 0.35)
    assert top_k_kl(logs(a=0.5, b=0.3, c=0.1), logs(b=0.4, a=0.25, d=0.2)) == pytest.approx(expected)


def test_lists_with_nothing_in_common_are_far_apart():
    assert top_k_kl(logs(a=0.9, b=0.05), logs(x=0.9, y=0.01)) > 3


weights = st.lists(st.floats(-8, 8), min_size=12, max_size=12)


@pytest.mark.slow
@given(weights, weights, st.integers(1, 12))
def test_top_k_kl_never_exceeds_the_kl_of_the_whole_vocabulary(one, other, k):
    p, q = ([x - math.log(sum(map(math.exp, logits))) for x in logits] for logits in (one, other))
    tops = [dict(sorted(enumerate(each), key=lambda pair: -pair[1])[:k]) for each in (p, q)]
    whole = sum(math.exp(a) * (a - b) for a, b in zip(p, q, strict=True))
    assert 0 <= top_k_kl(*tops) <= whole + 1e-4
    assert top_k_kl(tops[0], tops[0]) == 0
    if k == 12:
        assert top_k_kl(*tops) == pytest.approx(whole, abs=1e-6)


def test_a_tie_for_the_top_is_agreement():
    assert same_top_token(logs(a=0.4, b=0.4), logs(b=0.41, a=0.39))
    assert not same_top_token(logs(a=0.41, b=0.39), logs(b=0.41, a=0.39))


def test_one_prompt_gives_no_interval():
    assert interval_over([[0.1, 0.2]]) is None


@pytest.mark.parametrize(
    ("name", "kl", "interval", "agreed", "verdict"),
    [
        (CONTROL, 0.0026, (0.0017, 0.0036), 187, None),
        ("q8_0/q8_0", 0.0023, (0.0016, 0.0028), 185, Verdict.WITHIN_NOISE),
        ("q8_0/q4_0", 0.0072, (0.0049, 0.0097), 183, Verdict.DRIFT),
        ("q4_0/q4_0", 0.0292, (0.023, 0.036), 175, Verdict.DEGRADED),
    ],
)
def test_the_reference_lists_give_the_reference_figures(name, kl, interval, agreed, verdict):
    results = summarised(recorded("compare/forced-top20.json"))
    found = results[name]
    assert (round(found.kl, 4), found.positions, round(found.top1_agreement * 192)) == (kl, 192, agreed)
    assert found.kl_interval == pytest.approx(interval, rel=0.07)
    floor = results.pop(CONTROL)
    judge(Comparison("", None, {}, list(results.values()), noise_floor=floor, baseline=BASELINE))
    assert getattr(found, "verdict", None) == verdict


def test_recorded_lists_rank_the_types_as_llama_perplexity_does():
    """Its mean KLD on the same model and build: 0.00016, 0.0033 and 0.0286."""
    results = summarised(Path(__file__).parent / "recorded/top20.json")
    assert (
        0
        == results[BASELINE].kl
        < results["q8_0/q8_0"].kl
        < results["q8_0/q4_0"].kl
        < results["q4_0/q4_0"].kl
    )


class Counter:
    """Continues n with n + 1, except after the tokens in `slips`."""

    def __init__(self, slips):
        self.slips, self.requests = slips, 0

    def score(self, prompt, count):
        self.requests += 1
        tokens, steps = list(prompt), []
        for _ in range(count):
            steps.append(Step(-1 if tokens[-1] in self.slips else tokens[-1] + 1, {tuple(tokens): 0.0}))
            tokens.append(steps[-1].token)
        return Scored(steps, len(prompt))


@given(st.sets(st.integers(0, 99), max_size=12))
def test_every_position_is_scored_after_the_baselines_own_prefix(slips):
    server = Counter(slips)
    tops = follow(server, Trace("", [0], 1, [Step(token, {}) for token in range(1, 101)]))
    assert tops == [{tuple(range(length)): 0.0} for length in range(1, 101)]
    assert server.requests <= 5 * (1 + len(slips))


def test_a_text_prefix_that_splits_differently_is_left_out():
    class Merging:
        def score(self, prompt, count):
            return Scored([Step("?", {prompt: 0.0})], len(prompt) - prompt.endswith("ab"))

    trace = Trace("", "a", 1, [Step(letter, {}) for letter in "bcd"])
    assert follow(Merging(), trace) == [{"a": 0.0}, None, {"abc": 0.0}]
