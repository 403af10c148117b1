import pytest

from tests.accuracy import models


@pytest.mark.parametrize(
    "measure", [models.worked_figures, pytest.param(models.public_configs, marks=pytest.mark.slow)]
)
def test_the_bar_holds(measure):
    row = measure()
    assert row.holds, row
