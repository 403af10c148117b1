"""Text files as people save them. Every file that a user writes is read through here."""

import codecs
import sys
from pathlib import Path

from kvserve.core.errors import UsageError
from kvserve.core.units import format_size

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PASTED_SPACES = {0xA0: " ", 0x2007: " ", 0x2009: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None}


def read_text(source: str | Path, limit: int) -> str:
    """The text of a file, or of standard input for `-`, with \\n line ends."""
    name = "standard input" if source == "-" else str(source)
    try:
        if source == "-":
            raw = sys.stdin.buffer.read(limit + 1)
        else:
            with Path(source).expanduser().open("rb") as file:
                raw = file.read(limit + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    if len(raw) > limit:
        raise UsageError(f"{name} is larger than the limit of {format_size(limit)}; is it the right file?")
    text = _decode(raw)
    if text is None or "\0" in text:
        raise UsageError(f"{name} is not a text file; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def plain_spaces(text: str) -> str:
    """Undo the non-breaking and invisible spaces that come with text pasted from a web page."""
    return text.translate(_PASTED_SPACES)


def _decode(raw: bytes) -> str | None:
    encodings = [name for mark, name in _MARKS if raw.startswith(mark)][:1]
    if not encodings and b"\0" in raw[:2]:
        encodings = ["utf-16-be" if raw[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            return raw.decode(encoding)
        except UnicodeDecodeError:
            continue
    return None
