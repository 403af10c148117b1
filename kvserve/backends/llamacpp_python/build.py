"""Find llama-cpp-python, and learn what its libraries can do."""

import shutil
import sys
from collections.abc import Sequence

from kvserve.backends.contract.records import Engine
from kvserve.backends.llamacpp import build
from kvserve.backends.llamacpp_python.history import NEWEST
from kvserve.backends.shared import python_engine
from kvserve.core import pythons
from kvserve.core.storage import fingerprint, recall, remember
from kvserve.model.gguf import ARCHITECTURES

MODULE = ("-m", "llama_cpp.server")


def find_server(command: Sequence[str]) -> Engine | None:
    program = shutil.which(command[0]) if command else sys.executable
    if program is None:
        return None
    words = (program, *command[1:])
    package = python_engine.find_package("llama_cpp_python", pythons.folders_of(program))
    is_bare_python = pythons.is_python(program) and len(words) == 1
    if package is None:
        return None if is_bare_python else Engine(NEWEST, words, is_installed=True, release_is_known=False)
    libraries = build.libraries_in([package.folder / "llama_cpp/lib"])
    key, stamp = str(package.folder), fingerprint(libraries) + " ".join(ARCHITECTURES)
    traits = recall("llama-cpp-python", key, stamp)
    if traits is None:
        traits = build.read_traits(libraries)
        remember("llama-cpp-python", key, traits, stamp)
    words += MODULE if is_bare_python else ()
    return build.installed(
        package.release,
        words,
        accelerator=build.accelerator_of(libraries),
        fingerprint=package.fingerprint + fingerprint(libraries),
        **traits,
    )
