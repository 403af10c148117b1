"""Imports SGLang as if the described GPU were there, and keeps it from the real one."""

import json
import os
import sys
from collections.abc import Callable
from importlib.util import find_spec

from kvserve.backends.shared.probing.replies import Json
from kvserve.backends.shared.probing.stand_ins import GUESSES, constant, replace_modules

_KERNELS = (
    *("sgl_kernel", "sgl_fa3", "sgl_flash_mla", "flash_mla", "flashinfer", "deep_gemm", "deep_ep"),
    *("cutlass", "quack", "tilelang", "humming", "cuda"),
)
_FOR_PICTURES = ("torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")
_DRIVER_LIBRARIES = ("libcuda.", "libnvidia-ml.")


def _keep_from_the_driver(event: str, arguments: tuple[object, ...]) -> None:
    """SGLang would run nvidia-smi and nvcc, and get answers for this machine's GPU."""
    is_driver = event == "ctypes.dlopen" and any(name in str(arguments[0]) for name in _DRIVER_LIBRARIES)
    if is_driver or event == "subprocess.Popen":
        GUESSES.append(f"that {arguments[0]} is absent")
        raise FileNotFoundError(f"the probe does without {arguments[0]}")


def prepare() -> Callable[[Json], Json]:
    """SGLang picks kernels for the GPU while it is imported, so one run speaks for one kind of GPU."""
    replace_modules(lambda name: name.partition(".")[0] in _KERNELS)
    import torch
    import torch._dynamo
    import transformers.modeling_utils  # noqa: F401 (these two must still find CUDA absent)

    from kvserve.backends.shared.probing import described_gpu

    if not find_spec("torchvision"):
        replace_modules(lambda name: name.startswith(_FOR_PICTURES))
    sys.modules["pynvml"] = None  # type: ignore[assignment]
    sys.addaudithook(_keep_from_the_driver)
    described_gpu.describe(**json.loads(os.environ["KVSERVE_PROBED_GPU"]))
    described_gpu.install()
    torch.cuda.is_available = constant(True)
    torch.version.cuda = torch.version.cuda or "13.0"
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from kvserve.backends.sglang.probe.start import answer

    return answer
