"""A command's paths, as they are seen from outside its folder and its container."""

import posixpath
import re

from kvserve.importing.records import Place
from kvserve.profile.values import OLLAMA

_INNER_PATH = re.compile(r"""(?<![^\s"':,=])/[^\s"':,=\0]+""")


def is_path(text: str, *, is_file: bool = False) -> bool:
    """Rather than a hub id or a name of Ollama's. `is_file` says that a name ending in .gguf is one too."""
    if text.startswith(OLLAMA):
        return False
    is_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*(:[\w./-]+)?)?", text, re.ASCII)
    return not is_id or (is_file and text.lower().endswith(".gguf") and ":" not in text)


def is_windows_path(text: str) -> bool:
    return bool(re.match(r"[A-Za-z]:[\\/]|[\w.~ -]*\\\w", text))


def on_host(path: str, place: Place) -> str | None:
    """None where only the container has it."""
    if place.folder and not (path.startswith(("/", "~", "\0")) or is_windows_path(path)):
        path = posixpath.join(place.folder, path.removeprefix("./"))
    if place.container is None:
        return path
    # A folder whose files are mounted one by one.
    config = mounted(f"{path.rstrip('/')}/config.json", place)
    return mounted(path, place) or (config and posixpath.dirname(config))


def with_host_paths(value: str, place: Place) -> str:
    """A value may be a path, or hold some, as JSON, NAME=PATH and search lists do."""
    if not _INNER_PATH.search(value, 1) and (whole := mounted(value, place)):
        return whole
    return _INNER_PATH.sub(lambda path: mounted(path[0], place) or path[0], value)


def unmounted_paths(value: str, place: Place) -> list[str]:
    """Those in a value that only the container has. One word, such as /think in a template, is no path."""
    paths = (path for path in _INNER_PATH.findall(value) if re.search("[/.]", path[1:]))
    return [path for path in paths if on_host(path, place) is None]


def mounted(path: str, place: Place) -> str | None:
    mounts = place.container.mounts if place.container else {}
    target = max(
        (each for each in mounts if each and f"{path}/".startswith(f"{each}/")), key=len, default=None
    )
    if target is None:
        return None
    source = re.sub(r"^\0\$PWD\0", ".", mounts[target])
    return (source.rstrip("/") + path[len(target) :]) or "/"
