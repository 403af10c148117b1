from dataclasses import replace

import pytest

from kvserve.core.units import MIB
from kvserve.hardware.catalogue import CARDS, card_called, named_machine
from kvserve.hardware.cuda_context import cuda_context

(ANY_GPU,) = named_machine("sm89:24GiB").gpus


# The total and the free memory that llama.cpp printed for an idle card, in public logs and on the H100.
@pytest.mark.parametrize(
    ("name", "total", "free"),
    [
        ("Tesla T4", 14_912, 14_807),
        ("NVIDIA GeForce RTX 5060 Ti", 15_941, 15_803),
        ("NVIDIA L4", 22_563, 22_369),
        ("NVIDIA GeForce RTX 3090", 24_252, 23_991),
        ("NVIDIA A40", 45_498, 45_231),
        ("NVIDIA GeForce RTX 4090", 24_082, 23_687),
        ("NVIDIA GeForce RTX 5090", 32_109, 31_588),
        ("NVIDIA H100 80GB HBM3", 81_079, 80_552),
    ],
)
def test_the_context_is_what_an_idle_card_lacks(name, total, free):
    assert cuda_context(replace(ANY_GPU, name=name)).likely / MIB == pytest.approx(total - free, abs=8)


def test_it_is_unknown_for_another_card_and_for_a_part_of_one():
    assert cuda_context(ANY_GPU) is None
    assert cuda_context(replace(ANY_GPU, name="NVIDIA H100 80GB HBM3", mig=True)) is None


def test_each_card_is_found_by_the_name_that_it_is_given():
    assert [card for card in CARDS if card.multiprocessors and card_called(card.name) is not card] == []
