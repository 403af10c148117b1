"""Which GPUs a process sees under its vendor's variable, and how to pin it to some."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kvserve.hardware.machine import Gpu, Machine
from kvserve.hardware.nvidia import BUS_ORDER, CHOOSER, ORDER
from kvserve.hardware.vendor import Vendor
from kvserve.hardware.vendors import vendor_of
from kvserve.profile.schema import Options

_DEVICES = "LLAMA_ARG_DEVICE"


def _vendor(machine: Machine) -> Vendor | None:
    """None too where the engine listed the GPUs, since it has then applied the variables itself."""
    gpus = machine.cards[0] if machine.cards else machine.gpus
    return vendor_of(gpus[0]) if gpus and not gpus[0].device else None


def chooser_of(machine: Machine) -> str | None:
    vendor = _vendor(machine)
    return vendor.chooser if vendor else None


def choosers_of(machine: Machine) -> tuple[str, ...]:
    """All the variables that `seen_under` follows and `pin` replaces."""
    vendor = _vendor(machine)
    return tuple(filter(None, (vendor.outer_chooser, vendor.chooser, vendor.other_chooser))) if vendor else ()


def seen_under(machine: Machine, variables: Mapping[str, str]) -> Machine:
    """The machine as a process with these variables sees it. Numbers are read in nvidia-smi's order."""
    if ORDER in variables:
        machine = replace(machine, is_in_bus_order=variables[ORDER] == BUS_ORDER)
    vendor = _vendor(machine)
    given = {name: variables[name] for name in choosers_of(machine) if name in variables}
    if not (vendor and given):
        return machine
    choices = dict(machine.choices) | given
    inner = vendor.chooser if vendor.chooser in choices else vendor.other_chooser
    acting = [name for name in (vendor.outer_chooser, inner) if name and name in choices]
    cards = machine.cards or tuple((gpu,) for gpu in machine.gpus)
    for name in acting:
        entries = [entry.strip() for entry in choices[name].split(",")]
        gpus = _chosen(cards, entries)
        names = [entry for entry in entries if entry.isdecimal() or entry.startswith(("GPU-", "MIG-"))]
        if not machine.cards and len(gpus) < len(names):
            # A described machine may hold only the chosen GPUs, whose numbers and UUIDs it cannot know.
            gpus = tuple(replace(gpu, handle=each) for (gpu, *_), each in zip(cards, names, strict=False))
        cards = tuple((gpu,) for gpu in gpus)
    fault = None if gpus else f"{' with '.join(f'{name}={choices[name]}' for name in acting)} hides every GPU"
    choice = choices[acting[0]] if acting == [vendor.chooser] else ",".join(gpu.selector for gpu in gpus)
    return replace(machine, gpus=gpus, choice=choice, choices=tuple(choices.items()), gpu_fault=fault)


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
    if machine.gpus and machine.gpus[0].device:
        devices = ",".join(gpu.device or "" for gpu in gpus) or "none"
        return dict(machine.choices) | ({} if len(gpus) == len(machine.cards) else {_DEVICES: devices})
    if not gpus:
        return {CHOOSER: ""} if machine.gpus or machine.cards or not machine.is_local else {}
    vendor, count = _vendor(machine), len(machine.cards or machine.gpus)
    is_alone = options.gpus is None and machine.choice is None and count == len(machine.gpus) == 1
    if vendor is None or vendor.chooser is None or is_alone:
        return {}
    chosen = ",".join(gpu.selector for gpu in gpus)
    # Our numbers count every card, so an outer variable has to leave them all.
    every = ",".join(map(str, range(count)))
    others = {
        name: every if name == vendor.outer_chooser else chosen
        for name, _ in machine.choices
        if machine.cards
    }
    return {vendor.chooser: chosen, **others, **vendor.numbering}
