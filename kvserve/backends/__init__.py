"""One package for each engine of `core.engines`. Each part is loaded when it is asked for."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from kvserve.core.engines import ENGINES

if TYPE_CHECKING:
    from kvserve.backends.contract.backend import Backend


@cache
def load_part(engine: str, module: str, name: str) -> Any:
    """What one of the engine's modules defines. None where the engine has no such module."""
    path = f"{__name__}.{ENGINES[engine].package}.{module}"
    return getattr(import_module(path), name) if find_spec(path) else None


def get_backend(name: str) -> "Backend":
    backend: Backend = load_part(name, "backend", "BACKEND")
    return backend
