"""YAML to plain data, with the line of every key.

Scalars stay text, so that `on`, `0,92` and `1.10` reach the key's own parser as they were typed.
"""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from kvserve.core.errors import ProfileError

MAX_DEPTH = 32
MAX_NODES = 50_000
"""Counted with aliases expanded, so that a few lines cannot grow into gigabytes."""

KeyPath = tuple[str | int, ...]

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"


@dataclass
class Document:
    source: str
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    nodes: int = 0


def parse_yaml(text: str, source: str) -> Document:
    document = Document(source)
    try:
        _refuse_deep_nesting(text, source)
        roots = [root for root in yaml.compose_all(text, _Loader) if root.tag != _NULL]
    except (yaml.YAMLError, UnicodeError) as error:
        raise ProfileError(_describe(error, text, source)) from error
    if len(roots) > 1:
        raise ProfileError(f"{source}:{_line(roots[1])}: a second document starts here; keep one per file")
    if roots:
        document.data = _plain(roots[0], (), document)
    return document


def _refuse_deep_nesting(text: str, source: str) -> None:
    # The composer recurses in C, where running out of stack is a crash and not an exception.
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ProfileError(f"{source}:{line}: nested more than {MAX_DEPTH} levels deep; flatten it")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _plain(node: yaml.Node, path: KeyPath, document: Document) -> Any:
    document.nodes += 1
    if document.nodes > MAX_NODES or len(path) > MAX_DEPTH:
        raise ProfileError(
            f"{document.source}:{_line(node)}: more than {MAX_NODES} values or {MAX_DEPTH} levels, "
            "counting what aliases repeat; write the settings out"
        )
    document.lines.setdefault(path, _line(node))
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, path, document)
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, (*path, index), document) for index, item in enumerate(node.value)]
    return None if node.tag == _NULL else node.value


def _mapping(node: yaml.MappingNode, path: KeyPath, document: Document) -> dict[str, Any]:
    own: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key_node, value_node in node.value:
        where = f"{document.source}:{_line(key_node)}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise ProfileError(f"{where}: a key must be a word; put text that has braces in quotes")
        key = key_node.value
        if key in own:
            first = document.lines[*path, key]
            raise ProfileError(f"{where}: {key} is already set on line {first}; keep one of the two")
        document.lines[*path, key] = _line(key_node)
        value = _plain(value_node, (*path, key), document)
        if key_node.tag != _MERGE:
            own[key] = value
            continue
        for parent in value if isinstance(value, list) else [value]:
            if not isinstance(parent, dict):
                raise ProfileError(f"{where}: << merges mappings only; point it at one")
            merged = parent | merged
    return merged | own


def _describe(error: Exception, text: str, source: str) -> str:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        control = re.search(r"[^\t\n\x20-\x7e\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, control.start()) + 1 if control else 1
        return f"{source}:{line}: holds a control character; remove it"
    lines = text.split("\n")
    if mark.line < len(lines) and re.match(r" *\t", lines[mark.line]):
        return f"{source}:{mark.line + 1}: indented with a tab, which YAML forbids; use spaces"
    opened = getattr(error, "context_mark", None)
    start = f" ({getattr(error, 'context', '')} from line {opened.line + 1})" if opened else ""
    return (
        f"{source}:{mark.line + 1}: not valid YAML: {getattr(error, 'problem', error)}{start}; "
        "check the indentation, brackets and quotes, and that a space follows each colon"
    )
