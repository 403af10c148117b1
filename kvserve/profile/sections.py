"""Sections of keys, and how a tree of values is read into them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, MISSING, field, fields
from enum import Enum, auto
from typing import Any, NamedTuple, TypeVar

from kvserve.core.records import record
from kvserve.profile.values import Kind
from kvserve.profile.yamltext import KeyPath

REQUIRED: Any = MISSING


@record
class Section:
    _: KW_ONLY
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The keys that the profile writes, even with their default value."""


class Key(NamedTuple):
    default: Any
    kind: Kind | type[Section]
    description: str
    is_list: bool = False
    """Of sections."""

    @property
    def section(self) -> type[Section] | None:
        return self.kind if isinstance(self.kind, type) else None


def key(default: Any, kind: Kind | type[Section], description: str, *, is_list: bool = False) -> Any:
    metadata = {"key": Key(default, kind, description, is_list)}
    if isinstance(default, dict):
        return field(default_factory=dict, kw_only=True, metadata=metadata)
    return field(default=default, kw_only=True, metadata=metadata)


def keys_of(section: type[Section]) -> dict[str, Key]:
    return {each.name: each.metadata["key"] for each in fields(section) if each.metadata}


def values_of(section: Section) -> dict[str, Any]:
    return {name: getattr(section, name) for name in keys_of(type(section))}


class Fault(Enum):
    UNKNOWN_KEY = auto()
    MISSING_KEY = auto()
    NO_MAPPING = auto()
    NO_LIST = auto()


Complain = Callable[[KeyPath, Fault | ValueError], None]
S = TypeVar("S", bound=Section)


def read_section(section: type[S], tree: object, complain: Complain, path: KeyPath = ()) -> S | None:
    """It complains of every fault, and what it returns after one is of no use."""
    if not isinstance(tree, Mapping):
        complain(path, Fault.NO_MAPPING)
        return None
    keys, read = keys_of(section), dict[str, Any]()
    for name, known in keys.items():
        if name in tree:
            read[name] = _read_value(known, tree[name], complain, (*path, name))
        elif known.default is REQUIRED:
            complain((*path, name), Fault.MISSING_KEY)
            read[name] = None
    for name in tree:
        if name not in keys:
            complain((*path, name), Fault.UNKNOWN_KEY)
    return section(given=frozenset(read), **read)


def _read_value(known: Key, value: object, complain: Complain, path: KeyPath) -> object:
    if isinstance(known.kind, Kind):
        try:
            return known.kind.parse(value)
        except ValueError as error:
            complain(path, error)
    elif not known.is_list:
        return None if value is None else read_section(known.kind, value, complain, path)
    elif isinstance(value, list | tuple):
        return tuple(read_section(known.kind, item, complain, (*path, at)) for at, item in enumerate(value))
    else:
        complain(path, Fault.NO_LIST)
    return None
