"""YAML in which text stays text, also for the parsers of Compose and Kubernetes."""

import re
from collections.abc import Iterable, Sequence

import yaml

# Go's parsers read more plain words as numbers or booleans than PyYAML does: 1e3, 0o7, y and n.
_PLAIN = re.compile(r"(?:[A-Za-z/]|--?[A-Za-z])[\w./:@-]*(?<!:)", re.ASCII)
_NOT_TEXT = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"}
_NO_FOLDING = 2**30


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    is_plain = _PLAIN.fullmatch(text) and text.lower() not in _NOT_TEXT
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)


def manifest(documents: Iterable[object], comments: Sequence[str] = ()) -> str:
    text = yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=_NO_FOLDING)
    return "".join(f"# {comment}\n" for comment in comments) + text


def without_empty(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}
