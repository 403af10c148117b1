"""The table of vendors, and what each record answers."""

import pickle

import pytest

from kvserve import load_profile
from kvserve.hardware.catalogue import named_machine
from kvserve.hardware.vendors import meters_of
from kvserve.hardware.visibility import pin
from kvserve.supervise.gpus import GpuMemory


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("h100", "sm90"),
        ("sm120:16GiB", "sm120"),
        ("mi300x", "gfx942"),
        ("gfx1151:96GiB", "gfx1151"),
        ("amd:24GiB", None),
        ("apple:32GiB", "metal"),
    ],
)
def test_a_named_gpu_has_its_architecture(name, arch):
    assert named_machine(name).gpus[0].arch == arch


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("2xh100", {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}),
        ("2xmi300x", {"HIP_VISIBLE_DEVICES": "1"}),
        ("apple:32GiB", {}),
    ],
)
def test_each_vendor_pins_with_its_own_variable(name, variables):
    machine, options = named_machine(name), load_profile({"model": "org/model"}).options()
    assert pin(machine.gpus[-1:], options, machine) == variables


def test_meters_reach_the_supervisor_and_answer_for_a_gpu_that_is_gone():
    meters = pickle.loads(pickle.dumps(meters_of(named_machine("h100+mi300x").gpus)))
    memory = GpuMemory(meters)
    memory.mark()
    assert len(meters) == 1
    assert (memory.in_use(), memory.taken_by({1}), memory.is_as_before()) == (None, None, True)
