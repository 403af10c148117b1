"""Which GPUs a process sees under its vendor's variable, and how to pin it to some."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.nvidia import BUS_ORDER, CHOOSER, ORDER
from kvserve.hardware.vendors import vendor_of
from kvserve.profile.schema import Options


def chooser_of(machine: Machine) -> str | None:
    gpus = machine.cards[0] if machine.cards else machine.gpus
    return vendor_of(gpus[0]).chooser if gpus else None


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


def gpu_named(entry: int | str, machine: Machine) -> Gpu | None:
    """The GPU that an item of the profile's `gpus` stands for."""
    if isinstance(entry, int):
        return machine.gpus[entry] if entry < len(machine.gpus) else None
    return next((gpu for gpu in machine.gpus if gpu.handle.lower().startswith(entry.lower())), None)


def listed_gpus(options: Options, machine: Machine) -> tuple[Gpu, ...]:
    """Those that the profile allows."""
    named = [gpu_named(entry, machine) for entry in options.gpus or ()]
    is_valid = options.gpus is not None and None not in named
    return tuple(dict.fromkeys(filter(None, named))) if is_valid else machine.gpus


def pin(gpus: Sequence[Gpu], options: Options, machine: Machine) -> dict[str, str]:
    """The variables under which a process sees only these GPUs. HIP obeys CUDA's variable too."""
    if not gpus:
        return {CHOOSER: ""} if machine.gpus or machine.cards or not machine.is_local else {}
    chooser = chooser_of(machine)
    is_alone = options.gpus is None and machine.choice is None and len(machine.gpus) == 1
    if chooser is None or is_alone:
        return {}
    return {chooser: ",".join(gpu.selector for gpu in gpus), **vendor_of(gpus[0]).numbering}
