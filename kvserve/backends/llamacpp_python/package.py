"""Find llama-cpp-python, and tell which llama.cpp it carries."""

import shutil
import sys
from collections.abc import Sequence

from kvserve.backends.contract.records import Engine
from kvserve.backends.llamacpp import library
from kvserve.backends.shared import python_engine
from kvserve.core.releases import Release, release
from kvserve.core.storage import fingerprint, recall, remember
from kvserve.model.gguf import ARCHITECTURES

MODULE = ("-m", "llama_cpp.server")

# From this release on -> the llama.cpp whose rules apply. The trees in 0.3.16, 0.3.23, 0.3.35, 0.3.36 and
# 0.3.38 were read; the other rows are estimates, since CHANGELOG.md names only commits.
_VENDORED = (
    ("0.3.38", "1.0.0"),
    ("0.3.36", "0.5.0"),
    ("0.3.35", "0.1.0"),
    ("0.3.23", "b9222"),
    ("0.3.20", "b8646"),
    ("0.3.17", "b8224"),
    ("0.3.15", "b6191"),
)


def vendored(package: Release) -> Release:
    return release(next((inside for first, inside in _VENDORED if package.at_least(first)), "b5649"))


def find_server(command: Sequence[str], newest: Release) -> Engine | None:
    program = shutil.which(command[0]) if command else sys.executable
    if program is None:
        return None
    words = (program, *command[1:])
    package = python_engine.find_package("llama_cpp_python", python_engine.folders_of(program))
    is_bare_python = python_engine.is_python(program) and len(words) == 1
    if package is None:
        return None if is_bare_python else Engine(newest, words, is_installed=True, release_is_known=False)
    libraries = library.libraries_in([package.folder / "llama_cpp/lib"])
    key, stamp = str(package.folder), fingerprint(libraries) + " ".join(ARCHITECTURES)
    traits = recall("llama-cpp-python", key, stamp)
    if traits is None:
        traits = library.read_traits(libraries)
        remember("llama-cpp-python", key, traits, stamp)
    return Engine(
        package.release,
        words + MODULE if is_bare_python else words,
        is_installed=True,
        accelerator=library.accelerator_of(libraries),
        cuda=(traits["cuda_major"], 0) if "cuda_major" in traits else None,
        traits=traits,
    )
