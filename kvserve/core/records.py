"""Records that cost little to define, for the code that `check` and `up` load."""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Like `dataclass(frozen=True)`, except that only mypy forbids a change. Public classes do not use it.

    That one compiles six methods for each class, which took a third of the time of `check`.
    """
    cls.__doc__ = cls.__doc__ or cls.__name__  # else dataclass works out a signature to put there
    made: Any = dataclass(cls, eq=False, repr=False)
    compared = attrgetter("__class__", *(each.name for each in fields(made) if each.compare))
    made.__eq__ = lambda self, other: type(other) is type(self) and compared(self) == compared(other)
    made.__hash__ = lambda self: hash(compared(self))
    if "__repr__" not in vars(cls):
        made.__repr__ = _describe
    return cls


def _describe(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__name__}({', '.join(shown)})"
