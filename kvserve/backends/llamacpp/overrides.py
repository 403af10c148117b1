"""Flags that put tensors on another device than their layer's (common/arg.cpp). The first match wins."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvserve.backends.contract.arguments import PassedFlag
from kvserve.model.description import MOST_LAYERS

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
FLAGS = ("--override-tensor", "--cpu-moe", "--n-cpu-moe", "--n-cpu-ffn")

_DENSE = r"\.ffn_(up|down|gate)\."
_GPU_BUFFER = re.compile(r"(?:CUDA|ROCm|Vulkan|SYCL|MUSA|CANN|MTL)(\d{1,3})|Metal", re.ASCII)
# std::regex has these classes, which Python lacks.
_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "A-Za-z", "[:alnum:]": "A-Za-z0-9", "[:lower:]": "a-z"}


class Override(NamedTuple):
    pattern: str
    gpu: int | None = None
    """A position among the GPUs. None is the host."""


def experts_of(layers: int | str) -> tuple[Override, ...]:
    """Those of the first so many layers, or of `all`."""
    return _in_first(layers, EXPERTS) if isinstance(layers, int) else (Override(EXPERTS),)


def read_override(flag: PassedFlag) -> Sequence[Override]:
    """Raises ValueError where the engine would refuse the value."""
    if flag.is_called("--cpu-moe", "-cmoed"):
        return experts_of("all")
    if flag.is_called("--override-tensor", "-otd"):
        return tuple(_read_patterns(flag.value))
    if not re.fullmatch(r"\d{1,9}", flag.value, re.ASCII):
        raise ValueError("it takes a number of layers")
    return _in_first(int(flag.value), _DENSE if flag.is_called("--n-cpu-ffn") else EXPERTS)


def _in_first(count: int, tensors: str) -> tuple[Override, ...]:
    numbers = "|".join(map(str, range(min(count, MOST_LAYERS))))
    return (Override(rf"blk\.({numbers}){tensors}"),) if count else ()


def _read_patterns(value: str) -> Iterator[Override]:
    for entry in value.split(","):
        pattern, equals, buffer = entry.partition("=")
        gpu = _GPU_BUFFER.fullmatch(buffer)
        if not equals:
            raise ValueError("it takes PATTERN=DEVICE, with commas only between such pairs")
        if not (gpu or buffer == "CPU" or buffer.startswith("RPC")):
            raise ValueError(f"{buffer!r} is no device, as CPU and CUDA0 are")
        for name, members in _CLASSES.items():
            pattern = pattern.replace(name, members)
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is no regular expression ({error})") from None
        yield Override(pattern, int(gpu[1] or 0) if gpu else None)
