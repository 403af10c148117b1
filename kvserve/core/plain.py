"""Rebuild a record from the plain data of its JSON. A library for this takes 10 ms to import."""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

T = TypeVar("T")


def from_plain(kind: type[T], data: object) -> T:
    """Raises ValueError where the data has another shape. Keys that the record lacks are passed over."""
    try:
        return cast(T, _rebuilt(kind, data))
    except TypeError as error:  # a missing field
        raise ValueError(str(error)) from None


def _rebuilt(kind: Any, data: object) -> object:
    parts = get_args(kind)
    if get_origin(kind) is UnionType:
        (other,) = set(parts) - {NoneType}
        return None if data is None else _rebuilt(other, data)
    if is_dataclass(kind) and isinstance(kind, type) and isinstance(data, dict):
        given = (each for each in fields(kind) if each.name in data)
        return kind(**{each.name: _rebuilt(each.type, data[each.name]) for each in given})
    if get_origin(kind) is tuple and isinstance(data, list | tuple):
        kinds = parts[:1] * len(data) if parts[-1] is Ellipsis else parts
        return tuple(_rebuilt(*pair) for pair in zip(kinds, data, strict=True))
    if hasattr(kind, "_fields") and isinstance(data, list | tuple):
        return kind(*(_rebuilt(*pair) for pair in zip(kind.__annotations__.values(), data, strict=True)))
    if type(data) is kind or (type(data), kind) == (int, float):
        return kind(data)
    raise ValueError(f"{type(data).__name__} is no {kind}")
