"""YAML and INI text as plain data, and safe ways into data of unknown shape."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from kvserve.core.errors import ProfileError, UsageError
from kvserve.core.textfile import plain_spaces
from kvserve.importing.records import STEP, Reading
from kvserve.profile.yamltext import parse_yaml

# YAML cannot hold the NUL that marks an unresolved reference.
_STAND_IN = "\U000f0000"
_MOST_DOCUMENTS = 1000


class UnknownKindError(UsageError):
    """A document holds no server that kvserve reads. On a page of several, another one still may."""


def yaml_documents(text: str, source: str) -> Iterator[Any]:
    line = 0
    parts = re.split(r"(?m)^(?=---(?:\s|$))", plain_spaces(text).replace("\0", _STAND_IN))
    if len(parts) > _MOST_DOCUMENTS:
        raise UsageError(f"{source} holds more than {_MOST_DOCUMENTS} documents; paste just the server's")
    for part in parts:
        # Only a failure needs the true line numbers, which cost a pass over what came before.
        try:
            data = parse_yaml(part, source).data
        except ProfileError:
            data = parse_yaml("\n" * line + part, source).data
        line += part.count("\n")
        if data is not None:
            yield map_text(data, lambda scalar: scalar.replace("\0", "").replace(_STAND_IN, "\0"))


def ini_sections(text: str, source: str, reading: Reading) -> dict[str, dict[str, str]]:
    """As llama.cpp reads it, where a comment needs no space before it and a repeated section starts over.

    Keys above the first section say nothing of the others.
    """
    sections: dict[str, dict[str, str]] = {}
    section: dict[str, str] = {}
    for number, line in enumerate(plain_spaces(text).split("\n"), start=1):
        key, equals, value = (part.strip() for part in re.split("[;#]", line)[0].partition("="))
        if header := re.match(r"\s*+\[([^\]]+)\]", line):
            section = sections[header[1].strip()] = {}
        elif key and equals:
            section[key] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
        elif key or equals:
            raise UsageError(f"{source}:{number}: expected [section] or key = value")
    reading.spend(STEP * len(sections) * len(sections.get("*", ())))  # each model gets a copy
    return sections


def map_text(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {key.replace("\0", ""): map_text(value, change) for key, value in data.items()}
    if isinstance(data, list):
        return [map_text(item, change) for item in data]
    return change(data) if isinstance(data, str) else data


def mapping(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def items(data: Any) -> list[Any]:
    return data if isinstance(data, list) else [] if data is None else [data]


def mappings(data: Any) -> list[dict[str, Any]]:
    return [item for item in items(data) if isinstance(item, dict)]


def texts(data: Any) -> list[str]:
    return [item for item in items(data) if isinstance(item, str)]


def text_of(data: Any) -> str:
    return data if isinstance(data, str) else ""
