"""Records, to JSON and back."""

import json
from dataclasses import asdict

import pytest

from kvserve.backends.llamacpp.answer import Corrections, Sizes
from kvserve.core.plain import from_plain
from kvserve.core.starts import History, Room, Shortage, Start
from kvserve.model.description import Attention, Layer, RecurrentState

ROOM = Room((5, 6), 7)
HISTORY = History((Start(4096, ROOM, 4096, 1),), Shortage(8192, ROOM, "out of memory"), False)
LAYERS = (Layer(Attention(8, 2, 64, 64, window=128)), Layer(state=RecurrentState("mamba", 3, 4)))
ANSWER = Sizes(LAYERS, (), Corrections(1, 0.5, ((0, 9),)), ("f16", "q8_0"), "", max_context=9)
START = {"context": 1, "room": asdict(ROOM), "capacity_tokens": 1}


@pytest.mark.parametrize("made", [HISTORY, History(), ANSWER])
def test_a_record_comes_back_whole(made):
    for data in (asdict(made), json.loads(json.dumps(asdict(made)))):
        assert from_plain(type(made), data) == made


def test_unknown_keys_are_passed_over():
    assert from_plain(Start, START | {"later": 1}) == Start(1, ROOM, 1)


@pytest.mark.parametrize(
    "data",
    [
        None,
        [],
        {},
        *(START | {"context": value} for value in ("1", 1.0, True, None, 0, [1])),
        *(START | {"room": value} for value in (5, [[5], 7], {"gpus": [5]})),
        *(START | {"room": {"gpus": value, "host": 7}} for value in (5, "ab", ["5"], [[5]])),
    ],
)
def test_another_shape_is_a_value_error(data):
    with pytest.raises(ValueError, match=r"is no|missing|at least"):
        from_plain(Start, data)


def test_a_tuple_must_have_its_length():
    with pytest.raises(ValueError, match="shorter"):
        from_plain(Corrections, [1, 0.5, [[0]]])
