"""The releases of llama-cpp-python, and the llama.cpp that each carries."""

from kvserve.backends.llamacpp import history as llamacpp
from kvserve.core.releases import Change, Release, release

OLDEST = release("0.3.0")
NEWEST = release("0.3.38")

GENERIC_VISION = Change("0.3.38", evidence="The chat format mtmd in llama_cpp/server/model.py")

# The llama.cpp whose rules apply, newest first.
_VENDORED = {
    "1.0.0": Change("0.3.38", evidence="vendor/llama.cpp in 0.3.38"),
    "0.5.0": Change("0.3.36", evidence="vendor/llama.cpp in 0.3.36"),
    "0.1.0": Change("0.3.35", evidence="vendor/llama.cpp in 0.3.35"),
    "b9222": Change("0.3.23", evidence="vendor/llama.cpp in 0.3.23"),
    "b8224": Change("0.3.17", evidence="An estimate from CHANGELOG.md, which names only commits"),
    "b6191": Change("0.3.15", evidence="vendor/llama.cpp in 0.3.16; CHANGELOG.md"),
}


def vendored(package: Release) -> Release:
    return next(
        (release(text) for text, carriers in _VENDORED.items() if package in carriers), llamacpp.OLDEST
    )
