import pytest

from tests.accuracy import sglang


@pytest.mark.parametrize(
    "measure",
    [
        pytest.param(sglang.matrix_row, marks=pytest.mark.slow),
        sglang.outcome_row,
        sglang.cache_row,
        sglang.verdict_row,
        sglang.field_row,
    ],
)
def test_the_bar_holds(measure):
    row = measure()
    assert row.holds, (row.result, row.notes)
