"""Text files as people save them. Every file that a user writes is read through here."""

import json
import sys
from pathlib import Path

from charset_normalizer import from_bytes

from kvserve.core.errors import UsageError
from kvserve.core.units import format_size

_PASTED_SPACES = {0xA0: " ", 0x2007: " ", 0x2009: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None}


def read_text(source: str | Path, limit: int) -> str:
    """The text of a file, or of standard input for `-`, with \\n line ends."""
    return decode(read_bytes(source, limit), name_of(source))


def name_of(source: str | Path) -> str:
    return "standard input" if source == "-" else str(source)


def read_bytes(source: str | Path, limit: int, advice: str = "is it the right file?") -> bytes:
    name = name_of(source)
    try:
        if source == "-":
            raw = sys.stdin.buffer.read(limit + 1)
        else:
            with Path(source).expanduser().open("rb") as file:
                raw = file.read(limit + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error
    if len(raw) > limit:
        raise UsageError(f"{name} is larger than the limit of {format_size(limit)}; {advice}")
    return raw


def decode(raw: bytes, name: str) -> str:
    # The first of the two encodings that fits. An empty sample turns off the library's statistics, which
    # take a short Windows-1252 file for Chinese in UTF-16, and UTF-8 with one euro sign for Windows-1252.
    encodings = [json.detect_encoding(raw).removesuffix("-sig"), "cp1252"]
    match = from_bytes(raw, cp_isolation=encodings, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise UsageError(f"{name} is not a text file; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def plain_spaces(text: str) -> str:
    """Undo the non-breaking and invisible spaces that come with text pasted from a web page."""
    return text.translate(_PASTED_SPACES)
