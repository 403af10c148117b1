"""Has PyTorch answer for a described NVIDIA GPU, while every tensor on it lies on the meta device.

The real GPUs are hidden, and CUDA is never initialised.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from kvserve.backends.shared.probing.stand_ins import GUESSES, constant


@dataclass
class Properties:
    """With the names of `torch.cuda.get_device_properties`. The defaults hold during the import."""

    name: str = "NVIDIA H100"
    major: int = 9
    minor: int = 0
    total_memory: int = 80 << 30
    count: int = 1
    taken: int = 0
    """What `mem_get_info` leaves out of the free memory."""
    multi_processor_count: int = 132
    shared_memory_per_block_optin: int = 227 << 10
    L2_cache_size: int = 50 << 20
    is_integrated: bool = False


GPU = Properties()


def describe(name: str, capability: tuple[int, int], total_bytes: int, count: int) -> None:
    GPU.name, (GPU.major, GPU.minor), GPU.total_memory, GPU.count = name, capability, total_bytes, count


class Idle:
    """A stream, an event or a context of the device, on which nothing ever happens."""

    cuda_stream, device = 0, torch.device("meta")
    __init__ = __enter__ = __exit__ = constant(None)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return constant(None)


def install() -> None:
    """Call it before the engine is imported. `torch.cuda.is_available()` stays False."""
    answers: dict[str, Callable[[], object]] = {
        "get_device_properties": lambda: GPU,
        "get_device_capability": lambda: (GPU.major, GPU.minor),
        "get_device_name": lambda: GPU.name,
        "device_count": lambda: GPU.count,
        "mem_get_info get_memory_info": lambda: (GPU.total_memory - GPU.taken, GPU.total_memory),
        "memory_stats": dict,
        "current_stream default_stream stream device_index": Idle,
        "current_device current_device_index memory_allocated max_memory_allocated memory_reserved": int,
        "is_current_stream_capturing": bool,
        "synchronize empty_cache set_device set_device_index set_stream": constant(None),
        "reset_peak_memory_stats _lazy_init": constant(None),
    }
    for module in (torch.cuda, torch.accelerator):
        for names, answer in answers.items():
            for name in filter(vars(module).__contains__, names.split()):
                setattr(module, name, _ignoring_arguments(answer))
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, type(name, (Idle,), {}))
    _OnMeta().__enter__()


def _ignoring_arguments(answer: Callable[[], object]) -> Callable[..., object]:
    """A new function each time, since Dynamo refuses one object under two names."""
    return lambda *_, **__: answer()


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class _OnMeta(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    READS = (torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.cpu)

    def __torch_function__(self, function: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function in self.READS and args[0].is_meta:
            GUESSES.append("the value of a tensor")
            return function(torch.ones(args[0].shape, dtype=args[0].dtype, device="cpu"))
        if function is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], "meta", *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return function(*args, **kwargs)


def join_imaginary_ranks(rank: int, world_size: int) -> None:
    """In PyTorch's fake process group every collective returns at once, and no port is opened."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed, new_group = torch.distributed, torch.distributed.new_group
    distributed.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    distributed.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")
    distributed.monitored_barrier = constant(None)


def storages_of(tensors: Iterable[Any]) -> dict[int, int]:
    """The bytes on the GPU by address, so that views and tied weights count once."""
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_meta)
    return {storage._cdata: storage.nbytes() for storage in storages}
