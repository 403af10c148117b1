import pytest

from tests.accuracy.report import Log, bounded_row


def row_of(*logs):
    return bounded_row("logs", logs, typical=0.05, worst=0.3, unfair="too old")


@pytest.mark.parametrize(
    ("errors", "holds"),
    [((0.01, -0.05, 0.3), True), ((0.01, -0.06, 0.2), False), ((0.01, 0.02, -0.31), False)],
)
def test_only_the_figures_decide(errors, holds):
    assert row_of(*(Log("a log", error, "there is a good reason") for error in errors)).holds == holds


def test_an_unfair_log_is_printed_and_not_judged():
    row = row_of(Log("new", 0.01), Log("old", 4.0, is_fair=False))
    assert row.holds
    assert row.result.endswith("not judged: 1 too old, up to 400.0% off")
    assert row.notes == ("new: +1.0%", "old: +400.0% (not judged)")
