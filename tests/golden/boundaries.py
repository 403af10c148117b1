"""Every release boundary in an engine's package, and a way to move it by one release."""

import dataclasses
import pkgutil
from contextlib import contextmanager
from importlib import import_module
from typing import NamedTuple

from kvserve.backends.llamacpp.history import comparable
from kvserve.core.releases import Releases, release
from tests.golden.generator import RELEASES


class Move(NamedTuple):
    name: str
    record: Releases
    end: str
    """since or before."""
    to: str
    affects: str
    """The one release that changes sides."""

    def __str__(self):
        return f"{self.name}.{self.end} {getattr(self.record, self.end)} -> {self.to}"

    @contextmanager
    def made(self):
        was = getattr(self.record, self.end)
        object.__setattr__(self.record, self.end, self.to)
        _forget_results()
        try:
            yield
        finally:
            object.__setattr__(self.record, self.end, was)
            _forget_results()


_caches = []


def _forget_results():
    for cached in _caches:
        cached.cache_clear()


def moves(engine):
    """Each end of each record, one release later and one earlier."""
    found = []
    for name, record in _records(engine).values():
        for end in ("since", "before"):
            if first := getattr(record, end):
                earlier, later = _neighbours(engine, release(first))
                found += [Move(name, record, end, later, first), Move(name, record, end, earlier, earlier)]
    return found


def _neighbours(engine, boundary):
    if boundary.is_build:
        return f"b{boundary.order[1] - 1}", f"b{boundary.order[1] + 1}"
    # llama.cpp's last builds count as dotted versions, so they are no neighbours of the first of those.
    known = [each for each in map(release, RELEASES[engine]) if comparable(each) == each]
    earlier = max(each for each in known if each < boundary)
    return str(earlier), str(min(each for each in known if each > boundary))


def _records(engine):
    """Those of history.py go by their own names, and the others by the table that holds them."""
    package = import_module(f"kvserve.backends.{engine.replace('-', '_')}")
    names = sorted(
        (each.name for each in pkgutil.iter_modules(package.__path__)), key=lambda each: each != "history"
    )
    found = {}
    for name in names:
        module = import_module(f"{package.__name__}.{name}")
        for attribute, value in vars(module).items():
            if hasattr(value, "cache_clear") and value.__module__ == module.__name__ and value not in _caches:
                _caches.append(value)
            elif not attribute.startswith("__"):
                _collect(value, f"{name}.{attribute}", found)
    return found


def _collect(value, name, found):
    if isinstance(value, Releases):
        found.setdefault(id(value), (name, value))
    elif isinstance(value, dict):
        for key, item in value.items():
            _collect(item, f"{name}[{key}]", found)
    elif isinstance(value, tuple | list):
        for at, item in enumerate(value):
            _collect(item, f"{name}[{at}]", found)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            _collect(getattr(value, field.name), f"{name}.{field.name}", found)
