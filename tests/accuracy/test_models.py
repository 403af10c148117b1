import pytest

from tests.accuracy import models


@pytest.mark.parametrize("measure", [models.worked_figures, models.public_configs])
def test_the_bar_holds(measure):
    row = measure()
    assert row.holds, row
