"""One contract (`base.Backend`) and one package per engine, loaded when it is asked for."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvserve.backends.base import Backend


@cache
def get_backend(name: str) -> "Backend":
    """`name` is one of `core.names.BACKENDS`."""
    backend: Backend = import_module(f"{__name__}.{name.replace('-', '_')}.backend").BACKEND
    return backend
