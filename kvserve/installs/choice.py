"""Which engines kvserve can install, which variant suits a machine, and which install serves a profile."""

from dataclasses import replace
from typing import NamedTuple

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine
from kvserve.core.releases import Release
from kvserve.hardware.machine import Machine
from kvserve.hardware.vendor import Accelerator
from kvserve.hardware.vendors import vendor_of
from kvserve.installs.store import installed
from kvserve.profile.schema import Options


class Installable(NamedTuple):
    sources: tuple[str, ...]
    """In the order in which they are tried."""
    variants: tuple[str, ...]


INSTALLABLE = {
    "llamacpp": Installable(("conda-forge", "upstream"), ("cpu", "cuda", "vulkan", "rocm", "metal")),
    "vllm": Installable(("wheels",), ("cuda",)),
    "sglang": Installable(("wheels",), ("cuda",)),
}


def gpu_variants(machine: Machine) -> tuple[str, ...]:
    """Those that drive its GPUs, with the usual one first."""
    return vendor_of(machine.gpus[0]).accelerators if machine.gpus else ()


def variant_for(engine: str, machine: Machine, options: Options | None = None) -> str | None:
    """The one to install. None where kvserve has no build of this engine for the hardware."""
    offered = INSTALLABLE[engine].variants if engine in INSTALLABLE else ()
    suited = [Accelerator.CPU] if _uses_cpu(machine, options) else gpu_variants(machine)
    return next((str(variant) for variant in suited if variant in offered), None)


def _uses_cpu(machine: Machine, options: Options | None) -> bool:
    return not machine.gpus or bool(options and (options.gpus == () or options.gpu_layers == 0))


def managed_engine(
    backend: Backend, options: Options, machine: Machine, wanted: Release | None
) -> Engine | None:
    """The newest that suits. One for other hardware is left out, if a better one can be installed."""
    suited = [Accelerator.CPU] * _uses_cpu(machine, options) + [*gpu_variants(machine)]
    candidates = [each for each in installed(backend.name) if wanted in (None, each.release)]
    best = [each for variant in suited for each in candidates if each.variant == variant]
    for each in best or ([] if variant_for(backend.name, machine, options) else candidates):
        if found := backend.find(replace(options, command=(str(each.program),))):
            # The record tells the release better than a build does.
            return replace(found, release=each.release, release_is_known=True)
    return None
