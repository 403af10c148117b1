"""What a llama-server build says of itself: `--help`, `--version` and `--list-devices`."""

import re

from kvserve.backends.contract.arguments import Catalogue, KnownFlag
from kvserve.core.releases import Release, release
from kvserve.hardware.vendor import Accelerator

_OPTION = re.compile(r"(?m)^((?:-[\w.-]+, *)*--?[A-Za-z][\w.-]*)(?: (\S+(?: \S+)*))?")
_DEVICES = {
    "CUDA": Accelerator.CUDA,
    "ROCm": Accelerator.ROCM,
    "MTL": Accelerator.METAL,
    "Metal": Accelerator.METAL,
    "Vulkan": Accelerator.VULKAN,
    "SYCL": Accelerator.SYCL,
}
_HOST_DEVICES = ("BLAS", "CPU", "Accelerate")


def flags_in(help_text: str) -> tuple[KnownFlag, ...]:
    flags = []
    for option in _OPTION.finditer(help_text):
        names = tuple(name.strip() for name in option[1].split(","))
        hint = option[2] or ""
        arity = "2" if re.fullmatch(r"[A-Z]+ [A-Z]+", hint) else "1" if hint else "0"
        flags.append(KnownFlag(names, arity))
    return tuple(flags)


def cache_types_in(help_text: str) -> tuple[str, ...]:
    listed = re.search(r"--cache-type-k TYPE.*?allowed values:(.*?)\(default", help_text, re.DOTALL)
    return tuple(re.findall(r"\w+", listed[1])) if listed else ()


def accelerator_in(device_list: str) -> Accelerator | None:
    if "Available devices:" not in device_list:
        return None
    names = re.findall(r"(?m)^ +([A-Za-z]+)\d*: .*MiB free\)", device_list)
    gpus = [name for name in names if name not in _HOST_DEVICES]
    return next((kind for name, kind in _DEVICES.items() if name in gpus), None if gpus else Accelerator.CPU)


def release_of(flags: tuple[KnownFlag, ...], version_text: str, catalogue: Catalogue) -> Release:
    """The build number counts the commits of any git repository around the build, so the flags judge it."""
    if dotted := re.search(r"(?m)^version: (\d+\.\d+\.\d+)", version_text):
        return release(dotted[1])
    names = {name for flag in flags for name in flag.names}
    known = catalogue.releases
    nearest = min(range(len(known)), key=lambda at: len(names ^ set(catalogue.grammar(known[at]).by_name)))
    number = re.search(r"(?m)^version: (\d{4,5}) ", version_text)
    if number is None:
        return known[nearest]
    claimed = release(number[1])
    is_plausible = (nearest == 0 or known[nearest - 1] < claimed) and all(
        claimed < later for later in known[nearest + 1 :]
    )
    return claimed if is_plausible else known[nearest]
