"""The tools with which a Python environment can compile CUDA kernels."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from kvserve.core.records import record

_DEFAULT_TOOLKIT = Path("/usr/local/cuda")


@record
class CudaTools:
    missing: tuple[str, ...] = ()
    """Of nvcc and ninja."""
    has_packaged_nvcc: bool = False
    """The toolkit's Python packages are installed, and no variable names another. FlashInfer ignores them."""
    has_built_flashinfer: bool = False
    has_flashinfer_cubins: bool = False

    @property
    def missing_for_flashinfer(self) -> tuple[str, ...]:
        return () if self.has_built_flashinfer else self.missing


def find_tools(
    program: str, cuda: tuple[int, int] | None, folders: list[Path], env: Mapping[str, str]
) -> CudaTools:
    """`env` is the profile's. `up` puts the folder of the engine's program first on PATH."""
    variables = {**os.environ, **env}
    path = os.pathsep.join((str(Path(program).parent), variables.get("PATH", os.defpath)))
    home = variables.get("CUDA_HOME") or variables.get("CUDA_PATH")
    toolkits = str(Path(home, "bin")) if home else os.pathsep.join((path, str(_DEFAULT_TOOLKIT / "bin")))

    def is_installed(name: str) -> bool:
        return any(os.path.exists(folder / name) for folder in folders)  # noqa: PTH110 (never raises)

    packaged = f"nvidia/cu{cuda[0]}/bin/nvcc" if cuda else None
    places = {"nvcc": toolkits, "ninja": path}
    return CudaTools(
        missing=tuple(tool for tool, where in places.items() if not shutil.which(tool, path=where)),
        has_packaged_nvcc=bool(packaged and not home and is_installed(packaged)),
        has_built_flashinfer=is_installed("flashinfer_jit_cache"),
        has_flashinfer_cubins=is_installed("flashinfer_cubin"),
    )
