"""How a probe tells an engine's refusal from its own failure. This module stands for the engine."""

import json

import pytest

from kvserve.backends.shared.probing import stand_ins
from kvserve.backends.shared.probing.replies import refusals_by, reply_of


def checks():
    raise ValueError("the size does\nnot divide")


def asserts():
    assert not __name__, "too many heads"


def stumbles():
    int("many")


def trusts_a_library():
    json.loads("{")


def lacks_a_package():
    try:
        import kvserve.no_such_kernels  # noqa: F401
    except ImportError as error:
        raise ValueError("no backend is valid") from error


def believes_a_stand_in():
    if stand_ins.stand_in("kernels").is_too_old():
        raise ValueError("no backend is valid")


def sizes_by_a_stand_in():
    return 2 * stand_ins.stand_in("kernels").workspace_bytes()


def reply(work):
    def judged():
        with refusals_by(__name__.partition(".")[0]):
            return work()

    try:
        return reply_of(judged)
    finally:
        stand_ins.GUESSES.clear()


def test_a_check_of_the_engine_is_a_refusal_in_its_words():
    assert reply(checks) == {"refusal": "the size does not divide"}
    assert reply(asserts)["refusal"].startswith("too many heads")


@pytest.mark.parametrize(
    "work", [stumbles, trusts_a_library, lacks_a_package, believes_a_stand_in, sizes_by_a_stand_in]
)
def test_anything_else_is_a_failure(work):
    assert list(reply(work)) == ["failure"]
