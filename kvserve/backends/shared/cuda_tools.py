"""The finding for an engine that compiles CUDA kernels as it starts, and lacks a tool for that."""

from collections.abc import Iterator

from kvserve.backends.contract.records import Request
from kvserve.core.findings import Changes, Finding, Rule, Severity
from kvserve.hardware.cuda_toolkit import CudaTools
from kvserve.hardware.vendor import Accelerator
from kvserve.hardware.vendors import vendor_of

COMPILER_MISSING = Rule(
    "cuda-compiler-missing",
    Severity.WARNING,
    "The engine compiles kernels, and a tool for that is missing",
    "SGLang and FlashInfer compile kernels with nvcc and ninja, after the weights have loaded. nvcc is "
    "looked for under CUDA_HOME or CUDA_PATH if one is set, and else on PATH and in /usr/local/cuda. "
    "The package flashinfer-jit-cache holds FlashInfer's kernels ready-built; flashinfer-cubin holds only "
    "some of them. Kernels that an earlier start left in the cache may do, so the launch is not blocked.",
    "FlashInfer 0.7.6 jit/cpp_ext.py; SGLang 1.0.1 kernels/jit/utils/compile/toolchain.py; "
    "vLLM 0.35 utils/flashinfer.py",
    unknown=True,
)

_FIXES = {
    "nvcc": "install the CUDA toolkit and set CUDA_HOME to its folder",
    "ninja": "install ninja in the engine's environment",
}


def tools_of(request: Request) -> CudaTools:
    """Nothing is missing where nothing is known: on another machine, behind a wrapper, off NVIDIA's GPUs."""
    runs_cuda = any(Accelerator.CUDA in vendor_of(gpu).accelerators for gpu in request.gpus)
    return request.engine.cuda_tools if runs_cuda else CudaTools()


def review_missing(
    missing: tuple[str, ...], user: str, other_fix: str = "", changes: Changes | None = None
) -> Iterator[Finding]:
    if missing:
        yield COMPILER_MISSING.found(
            f"{user} compiles kernels after the load, and will not find {' or '.join(missing)}.",
            fix=f"To compile them, {', and '.join(_FIXES[tool] for tool in missing)}. {other_fix}".strip(),
            set=changes,
        )
