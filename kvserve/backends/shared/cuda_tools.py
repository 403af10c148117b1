"""The tools with which vLLM and SGLang compile CUDA kernels as they start, and the findings on them."""

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kvserve.backends.contract.records import Request
from kvserve.backends.shared.python_engine import Package
from kvserve.core.findings import Changes, Finding, Rule, Severity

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

SAMPLER_SWITCH, COMPATIBILITY_SWITCH = "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_ENABLE_CUDA_COMPATIBILITY"

_DEFAULT_TOOLKIT = Path("/usr/local/cuda")
_FIXES = {
    "nvcc": "install the CUDA toolkit and set CUDA_HOME to its folder",
    "ninja": "install ninja in the engine's environment",
}


@dataclass(frozen=True)
class CudaTools:
    missing: tuple[str, ...] = ()
    """Of nvcc and ninja."""
    has_packaged_nvcc: bool = False
    """The toolkit's Python packages are installed, and no variable names another. FlashInfer ignores them."""
    has_built_flashinfer: bool = False
    has_flashinfer_cubins: bool = False
    switches: Mapping[str, bool] = field(default_factory=dict)
    """Those of vLLM's that are set, in the profile or around it."""

    @property
    def missing_for_flashinfer(self) -> tuple[str, ...]:
        return () if self.has_built_flashinfer else self.missing


def find_tools(program: str, package: Package, folders: list[Path], env: Mapping[str, str]) -> CudaTools:
    """`env` is the profile's. `up` puts the folder of the engine's program first on PATH."""
    variables = {**os.environ, **env}
    path = os.pathsep.join((str(Path(program).parent), variables.get("PATH", os.defpath)))
    home = variables.get("CUDA_HOME") or variables.get("CUDA_PATH")
    toolkits = str(Path(home, "bin")) if home else os.pathsep.join((path, str(_DEFAULT_TOOLKIT / "bin")))

    def is_installed(name: str) -> bool:
        return any(os.path.exists(folder / name) for folder in folders)  # noqa: PTH110 (never raises)

    packaged = f"nvidia/cu{package.cuda[0]}/bin/nvcc" if package.cuda else None
    places = {"nvcc": toolkits, "ninja": path}
    return CudaTools(
        missing=tuple(tool for tool, where in places.items() if not shutil.which(tool, path=where)),
        has_packaged_nvcc=bool(packaged and not home and is_installed(packaged)),
        has_built_flashinfer=is_installed("flashinfer_jit_cache"),
        has_flashinfer_cubins=is_installed("flashinfer_cubin"),
        switches={
            name: variables[name].strip().lower() in ("1", "true")
            for name in (SAMPLER_SWITCH, COMPATIBILITY_SWITCH)
            if name in variables
        },
    )


def tools_of(request: Request) -> CudaTools:
    """Nothing is missing where nothing is known: on another machine, behind a wrapper, off NVIDIA's GPUs."""
    tools = request.engine.traits.get("cuda_tools")
    is_nvidia = any(gpu.vendor == "nvidia" for gpu in request.gpus)
    return tools if is_nvidia and isinstance(tools, CudaTools) else CudaTools()


def review_missing(
    missing: tuple[str, ...], user: str, other_fix: str = "", changes: Changes | None = None
) -> Iterator[Finding]:
    if missing:
        yield COMPILER_MISSING.found(
            f"{user} compiles kernels after the load, and will not find {' or '.join(missing)}.",
            fix=f"To compile them, {', and '.join(_FIXES[tool] for tool in missing)}. {other_fix}".strip(),
            set=changes,
        )
