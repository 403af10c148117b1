"""HTML in which every string is text, unless it was built here."""

from collections.abc import Iterable
from html import escape


class Markup(str):
    """Already escaped."""


Content = str | None | Iterable["Content"]


def element(name: str, *children: Content, **attributes: object) -> Markup:
    """`class_` is class, and other underscores are hyphens. None leaves an attribute out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{_flatten(children)}</{name}>")


def _flatten(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(content)
    return "".join(map(_flatten, content or ()))
