import pytest

from tests.accuracy import llamacpp


def test_recorded_runs_meet_their_bars():
    rows = llamacpp.recorded_rows()
    assert [row for row in rows if not row.holds] == []
    assert [row.cases for row in rows] == [146, 43, 35]


@pytest.mark.parametrize(
    "measure",
    [
        pytest.param(llamacpp.real_server_row, marks=pytest.mark.slow),
        llamacpp.field_row,
        llamacpp.field_buffer_row,
        llamacpp.worked_row,
    ],
)
def test_the_bar_holds(measure):
    row = measure()
    assert row.holds, row
