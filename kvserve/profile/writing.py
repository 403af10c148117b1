"""Write a profile as YAML that reads back the same, with comments."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from kvserve.profile.schema import ENGINE_KEYS

_WIDTH = 100
_NO_FOLDING = 2**30


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # Escapes keep line breaks and non-breaking spaces, which loading would otherwise tidy away.
    node = dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')
    dumper.allow_unicode = dumper.allow_unicode and text.isprintable()
    return node


class _Bare(str):
    """A number or a switch, which loading keeps as the text that was typed."""


def _represent_bare(dumper: _Dumper, text: _Bare) -> yaml.ScalarNode:
    tag = dumper.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    is_bare = tag.endswith((":int", ":float", ":bool")) and text.isprintable()
    return dumper.represent_scalar(tag, str(text)) if is_bare else _represent_text(dumper, str(text))


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(_Bare, _represent_bare)


def as_typed(value: Any) -> Any:
    """A loaded tree whose numbers and switches get no quotes. What goes to the engine as text keeps them."""
    if isinstance(value, Mapping):
        return {key: item if key in ENGINE_KEYS else as_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(as_typed, value))
    return _Bare(value) if isinstance(value, str) else value


def profile_text(
    tree: Mapping[str, Any], comments: Mapping[str, str] | None = None, header: Sequence[str] = ()
) -> str:
    """`comments` go above their dotted keys, and `header` above everything."""
    lines = [line for text in header for line in _comment(text, "")]
    return "\n".join([*lines, *_lines(tree, comments or {}, "", "")]) + "\n"


def _comment(text: str, indent: str) -> list[str]:
    plain = "".join(character if character.isprintable() else " " for character in text)
    start = f"{indent}# "
    wrapped = textwrap.wrap(
        plain,
        _WIDTH,
        initial_indent=start,
        subsequent_indent=start,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped or [start.rstrip()]


def _inline(value: object) -> str:
    text = yaml.dump(
        [value],
        Dumper=_Dumper,
        default_flow_style=True,
        width=_NO_FOLDING,
        sort_keys=False,
        allow_unicode=True,
    )
    return text.strip()[1:-1]


def _lines(tree: Mapping[str, Any], comments: Mapping[str, str], prefix: str, indent: str) -> Iterator[str]:
    for key, value in tree.items():
        if prefix + key in comments:
            yield from _comment(comments[prefix + key], indent)
        start = f"{indent}{_inline(key)}:"
        if isinstance(value, Mapping) and value:
            yield start
            yield from _lines(value, comments, f"{prefix}{key}.", indent + "  ")
        elif isinstance(value, list | tuple) and len(f"{start} {_inline(value)}") > _WIDTH:
            yield start
            yield from (f"{indent}  - {_inline(item)}" for item in value)
        else:
            yield f"{start} {_inline(value)}"
