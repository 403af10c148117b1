"""Has vLLM take the described GPU for a real one, with all of its kernels present."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

from kvserve.backends.shared.probing import described_gpu
from kvserve.backends.shared.probing.described_gpu import GPU
from kvserve.backends.shared.probing.stand_ins import constant, replace_modules, stand_in

_KERNEL_PACKAGES = ("cuda", "flashinfer", "cutlass", "quack", "tilelang")
"""They come with vLLM. Only an install without its dependencies gets stand-ins for them."""
_DEEP_GEMM = ("deep_gemm", "vllm.third_party.deep_gemm")
_CUTLASS_FROM = {
    "scaled_mm_supports_fp8": 89,
    "scaled_mm_supports_block_fp8": 90,
    "scaled_mm_supports_fp4": 100,
    "group_gemm_supported": 90,
}
"""What the compiled extension would say of a compute capability."""


def install() -> None:
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    absent = {name for name in _KERNEL_PACKAGES if not find_spec(name)}
    replace_modules(
        lambda name: _is_extension(name) or name.startswith(_DEEP_GEMM) or name.split(".")[0] in absent
    )
    if "cutlass" in absent:
        vars(import_module("cutlass.cute.runtime"))["find_runtime_libraries"] = constant([])
    described_gpu.install()
    _replace_operators()
    _replace_triton_driver()
    _choose_cuda()
    from vllm.utils import torch_utils

    # After vLLM's import of Dynamo, which needs the real classes.
    torch.Stream, torch.Event = torch.cuda.Stream, torch.cuda.Event
    torch_utils._cuda_device_count_stateless = lambda *_: GPU.count
    torch_utils.get_accelerator_view_from_cpu_tensor = torch_utils.get_cuda_view_from_cpu_tensor = lambda t: t


def _is_extension(name: str) -> bool:
    last = name.rpartition(".")[2]
    is_compiled = last == "cumem_allocator" or (last.startswith("_") and "C" in last.split("_"))
    return name.startswith("vllm.") and is_compiled


def _replace_operators() -> None:
    namespace = type(torch.ops._C)
    look_up = namespace.__getattr__

    def operator(self: Any, name: str) -> Any:
        try:
            return look_up(self, name)
        except AttributeError:
            # A module that registers shapes for the operators that exist must not find a stand-in.
            caller = sys._getframe(1).f_code
            registers = caller.co_name == "<module>" and "register_fake" in caller.co_names
            if registers or name.startswith("__") or not _is_extension(f"vllm.{self.name}"):
                raise
            return stand_in(name)

    namespace.__getattr__ = operator
    for query, least in _CUTLASS_FROM.items():
        setattr(torch.ops._C, f"cutlass_{query}", least.__le__)


def _replace_triton_driver() -> None:
    from triton.backends import backends
    from triton.runtime import driver

    for name, backend in backends.items():
        backend.driver.is_active = constant(name == "nvidia")
    active: Any = stand_in("driver")
    active.get_current_target = lambda: SimpleNamespace(
        backend="cuda", arch=10 * GPU.major + GPU.minor, warp_size=32
    )
    active.utils.get_device_properties = constant(
        {
            "max_shared_mem": GPU.shared_memory_per_block_optin,
            "multiprocessor_count": GPU.multi_processor_count,
        }
    )
    driver.set_active(active)


def _choose_cuda() -> None:
    """The platform without NVML asks PyTorch about the GPU, and never the driver."""
    from vllm import platforms

    platforms.resolve_current_platform_cls_qualname = constant("vllm.platforms.cuda.NonNvmlCudaPlatform")
    platforms._current_platform = None
    cuda, capability = type(platforms.current_platform), platforms.interface.DeviceCapability
    # vLLM remembers these two, and each question may describe another GPU.
    cuda.device_count = staticmethod(lambda: GPU.count)
    cuda.get_device_capability = staticmethod(lambda *_, **__: capability(GPU.major, GPU.minor))
