import pytest

from kvserve.compare.results import Verdict
from kvserve.compare.verdict import format_kl
from tests.compare.made_up import judged, variant


@pytest.mark.parametrize(
    ("kl", "floor", "verdict"),
    [
        (0.0, 0.002, Verdict.WITHIN_NOISE),
        (0.0, None, Verdict.WITHIN_NOISE),
        (0.0039, 0.002, Verdict.WITHIN_NOISE),
        (0.0041, 0.002, Verdict.DRIFT),
        (0.00017, 0.000001, Verdict.DRIFT),
        (0.03, 0.002, Verdict.DEGRADED),
        (0.003, None, Verdict.UNDECIDED),
        (0.1, None, Verdict.DEGRADED),
        (None, 0.002, Verdict.UNDECIDED),
        ([0.001] * 5 + [0.05], 0.002, Verdict.UNDECIDED),
        ([0.001] * 3, [0.002] * 3, Verdict.UNDECIDED),
    ],
)
def test_verdict_from_kl(kl, floor, verdict):
    found = judged(variant("x", kl), floor=floor).variants[1]
    assert (found.verdict, found.passed) == (verdict, verdict is Verdict.WITHIN_NOISE)


def test_few_positions_pass_no_gate():
    found = judged(variant("x", 0.0, positions=4), max_kl=1).variants[1]
    assert (found.verdict, found.passed) == (Verdict.UNDECIDED, False)


def test_a_late_collapse_is_found_under_a_harmless_mean():
    levels = [0.001] * 5 + [[0.001] * 4000 + [0.6] * 40]
    found = judged(variant("x", levels), max_kl=0.01).variants[1]
    assert found.kl < 0.004
    assert (found.verdict, found.passed) == (Verdict.DEGRADED, False)
    assert "token 4014 of 'p5'" in found.reason


def test_one_wild_position_is_no_collapse():
    found = judged(variant("x", [0.001] * 5 + [[0.001] * 4000 + [20.0]])).variants[1]
    assert found.verdict is Verdict.WITHIN_NOISE


@pytest.mark.parametrize(
    ("right", "lost", "verdict"),
    [
        ("-----+--", 5, Verdict.DEGRADED),
        ("--++++--", 2, Verdict.WITHIN_NOISE),
        ("-----+++", 5, Verdict.WITHIN_NOISE),
    ],
)
def test_lost_answers_count_only_beyond_chance(right, lost, verdict):
    found = judged(variant("x", 0.002, right=right), right="++++++--").variants[1]
    assert (found.lost, found.verdict, found.recall) == (lost, verdict, right.count("+") / 8)


@pytest.mark.parametrize(
    ("max_kl", "best", "ok"), [(None, "q8", True), (0.01, "q5", False), (0.05, "q4", True), (0, "f16", False)]
)
def test_the_best_is_the_smallest_per_token_that_passed(max_kl, best, ok):
    others = (
        variant("q4", 0.03, share=0.28),
        variant("q8", 0.002, share=0.53),
        variant("q5", 0.007, share=0.35),
    )
    comparison = judged(*others, max_kl=max_kl)
    assert (comparison.best, comparison.ok) == (best, ok)


def test_the_advice_names_a_limit_that_admits_the_drift():
    assert "--max-kl 0.008 admits it" in judged(variant("fp8", 0.007, share=0.5)).recommendation
    assert judged(variant("fp8", 0.007, share=0.5), max_kl=0.008).best == "fp8"


def test_a_variant_of_the_same_size_does_not_replace_the_baseline():
    assert judged(variant("again", 0.0, share=0.999)).best == "f16"


@pytest.mark.parametrize("state", [{"started": False, "finished": False}, {"finished": False}])
def test_a_variant_that_failed_is_never_best_and_fails_the_gate(state):
    comparison = judged(variant("x", 0.0, share=0.5, cause="It died.", **state), max_kl=1)
    assert (comparison.best, comparison.ok) == ("f16", False)


def test_an_interrupted_comparison_recommends_nothing():
    comparison = judged(variant("x", 0.0, share=0.5), complete=False)
    assert (comparison.best, comparison.ok) == (None, False)


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0"), (1.2e-6, "0.000001"), (0.00234, "0.0023"), (0.03, "0.030"), (12.3, "12.30")]
)
def test_format_kl(value, text):
    assert format_kl(value) == text
