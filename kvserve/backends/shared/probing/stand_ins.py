"""Stand-ins for compiled kernels, which link against the driver and cannot run without a GPU."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

GUESSES: list[str] = []
"""The made-up values that the engine has acted on. After one, its errors are no longer refusals."""


def constant(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


class StandIn(type):
    """Can be called, indexed, subclassed and asked for any attribute. No size can come from it."""

    def __getattr__(cls, name: str) -> "StandIn":
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, made := stand_in(f"{cls.__name__}.{name}"))
        return made

    __iter__ = None  # or Python would iterate by index, for ever

    def __getitem__(cls, _parameters: object) -> "StandIn":
        return _Result(f"{cls.__name__}[]", (), {})

    def __call__(cls, *args: object, **kwargs: object) -> Any:
        is_subclass = cls.__bases__ != (object,)
        return super().__call__(*args, **kwargs) if is_subclass else _Result(f"{cls.__name__}()", (), {})


class _Result(StandIn):
    def __bool__(cls) -> bool:
        GUESSES.append(cls.__name__)
        return True


def stand_in(name: str) -> StandIn:
    return StandIn(name, (), {"__init__": constant(None)})


class _Finder:
    def __init__(self, is_replaced: Callable[[str], bool]) -> None:
        self.is_replaced = is_replaced

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if self.is_replaced(name) else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        contents = stand_in(module.__name__)
        vars(module)["__getattr__"] = lambda name: StandIn.__getattr__(contents, name)


def replace_modules(is_replaced: Callable[[str], bool]) -> None:
    """These modules, installed or not, are imported as modules that hold a stand-in under every name."""
    sys.meta_path.insert(0, _Finder(is_replaced))
