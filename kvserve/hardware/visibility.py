"""Which GPUs a process sees under CUDA_VISIBLE_DEVICES, or AMD's counterpart."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvserve.hardware.machine import Gpu, Machine

CHOOSERS = {"nvidia": "CUDA_VISIBLE_DEVICES", "amd": "HIP_VISIBLE_DEVICES"}
ORDER, BUS_ORDER = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"
"""CUDA numbers the GPUs as nvidia-smi does only when it is told to. By default it puts the fastest first."""


def chooser_of(machine: Machine) -> str | None:
    gpus = machine.cards[0] if machine.cards else machine.gpus
    return CHOOSERS.get(gpus[0].vendor) if gpus else None


def seen_under(machine: Machine, variables: Mapping[str, str]) -> Machine:
    """The machine as a process with these variables sees it. Numbers are read in nvidia-smi's order."""
    if ORDER in variables:
        machine = replace(machine, is_in_bus_order=variables[ORDER] == BUS_ORDER)
    chooser = chooser_of(machine)
    if chooser is None or chooser not in variables:
        return machine
    choice = variables[chooser]
    entries = [entry.strip() for entry in choice.split(",")]
    gpus = _chosen(machine.cards or [(gpu,) for gpu in machine.gpus], entries)
    names = [entry for entry in entries if entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))]
    if not machine.cards and len(gpus) < len(names):
        # A described machine may hold only the chosen GPUs, whose numbers and UUIDs it cannot know.
        gpus = tuple(replace(gpu, handle=name) for gpu, name in zip(machine.gpus, names, strict=False))
    fault = None if gpus else f"{chooser}={choice} hides every GPU"
    return replace(machine, gpus=gpus, choice=choice, gpu_fault=fault)


def _chosen(cards: Sequence[Sequence[Gpu]], entries: Sequence[str]) -> tuple[Gpu, ...]:
    """CUDA stops at the first bad entry, and sees nothing if one is repeated."""
    chosen: list[Gpu] = []
    for entry in entries:
        if entry.isdecimal():
            matches = [card[0] for number, card in enumerate(cards) if str(number) == entry]
        else:
            matches = [gpu for card in cards for gpu in card if entry[4:] and gpu.handle.startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return ()
        chosen += matches
    return tuple(chosen)
