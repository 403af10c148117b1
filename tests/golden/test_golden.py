"""The answers are those that were recorded, and the record would notice a change."""

import pytest

from tests import golden
from tests.golden import witnesses
from tests.golden.answers import answer

_SAMPLED = 25


def moved(group, step):
    cases, digests = golden.stored_cases(group), golden.stored_digests(group)
    assert list(cases) == list(digests)
    sample = list(cases)[::step]
    return [name for name in sample if golden.digest(answer(golden.complete(cases[name]))) != digests[name]]


@pytest.mark.parametrize("step", [_SAMPLED, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("group", golden.GROUPS)
def test_the_answers_are_as_recorded(group, step):
    assert not moved(group, step), "see `python -m tests.golden diff`, and `record` if that is meant"


@pytest.mark.slow
@pytest.mark.parametrize("engine", golden.ENGINES)
def test_moving_any_release_boundary_by_one_changes_an_answer(engine):
    assert [str(move) for move in witnesses.unwitnessed(engine)] == []
