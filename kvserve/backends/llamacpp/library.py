"""What only the bytes of a build's libraries tell: `--help` and `--list-devices` do not."""

import mmap
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvserve.model.gguf import ARCHITECTURES

_ACCELERATORS = {"cuda": "cuda", "hip": "rocm", "metal": "metal", "vulkan": "vulkan", "sycl": "sycl"}
_PAIR = rb"(?:b?f16|f32|f8_e4m3|q[458]_[01])-(?:b?f16|f32|f8_e4m3|q[458]_[01])"
_NEAR = 2**16


def libraries_in(folders: Iterable[Path]) -> list[Path]:
    """llama.cpp's libraries, each once, whatever links lead to it."""
    found = (
        path.resolve()
        for folder in folders
        for pattern in ("libggml*", "libllama.*")
        for path in sorted(folder.glob(pattern))
        if path.suffix != ".a"
    )
    return list(dict.fromkeys(found))


def accelerator_of(libraries: Sequence[Path]) -> str | None:
    """The GPU library that is among them. None where the devices were not split into libraries."""
    present = (kind for name, kind in _ACCELERATORS.items() if _named(libraries, f"libggml-{name}"))
    return next(present, "cpu" if _named(libraries, "libggml-cpu") else None)


def read_traits(libraries: Sequence[Path], program: Path | None = None) -> dict[str, Any]:
    """A static build holds everything in the program."""
    cuda = _named(libraries, "libggml-cuda") or _named(libraries, "libggml.") or program
    core = _named(libraries, "libllama.") or program
    traits: dict[str, Any] = {}
    with _mapped(cuda) as content:
        if content.find(b"ggml_cuda_init") >= 0:
            traits |= _cuda_traits(content)
    with _mapped(core) as content:
        # Without this old name, the file is not the one that holds the list of architectures.
        if content.find(b"gptneox\0") >= 0:
            absent = (name for name in ARCHITECTURES if content.find(f"{name}\0".encode()) < 0)
            traits["absent_architectures"] = sorted(absent)
    return traits


def _cuda_traits(content: "mmap.mmap | bytes") -> dict[str, Any]:
    traits: dict[str, Any] = {}
    if (at := content.find(b"FA_QUANTS\0")) >= 0:
        listed = re.search(rb"(?:%s,)+%s\0" % (_PAIR, _PAIR), content[max(0, at - _NEAR) : at + _NEAR])
        traits["cuda_pairs"] = "any"
        traits["native_pairs"] = listed[0][:-1].decode().split(",") if listed else None
    else:
        traits["cuda_pairs"] = "all-quants" if content.find(b"FA_ALL_QUANTS\0") >= 0 else "equal"
    at = content.find(b"libcudart.so.")
    if at >= 0 and (runtime := re.match(rb"libcudart\.so\.(\d+)", content[at : at + 20])):
        traits["cuda_major"] = int(runtime[1])
    return traits


def _named(libraries: Sequence[Path], start: str) -> Path | None:
    return next((path for path in libraries if path.name.startswith(start)), None)


@contextmanager
def _mapped(path: Path | None) -> Iterator["mmap.mmap | bytes"]:
    """A CUDA library can be a gigabyte. One that cannot be read tells nothing."""
    try:
        with (path or Path()).open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        yield b""
        return
    with content:
        yield content
