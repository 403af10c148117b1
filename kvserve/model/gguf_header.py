"""The header of a GGUF file, read in pieces and without its vocabulary.

`gguf.GGUFReader` takes 12.9 s on a Qwen vocabulary; stepping over the strings takes 0.05 s.
"""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from kvserve.core.errors import ModelError
from kvserve.core.units import MIB, format_size, round_up
from kvserve.model.description import MOST_LAYERS

MAX_KEYS = 65_536
MAX_TENSORS = 1_000_000
MAX_ARRAY_ITEMS = 16_000_000
MAX_STRING_BYTES = 64 * MIB

ReadRange = Callable[[int, int], bytes]
"""Gives up to `length` bytes from `offset`."""

_PIECE = MIB
_LONGEST_KEPT_TEXT = 1024
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# ggml type -> values in a block, bytes in a block
_BLOCKS = {
    0: (1, 4),
    1: (1, 2),
    2: (32, 18),
    3: (32, 20),
    6: (32, 22),
    7: (32, 24),
    8: (32, 34),
    10: (256, 84),
    11: (256, 110),
    12: (256, 144),
    13: (256, 176),
    14: (256, 210),
    16: (256, 66),
    17: (256, 74),
    18: (256, 98),
    19: (256, 50),
    20: (32, 18),
    21: (256, 110),
    22: (256, 82),
    23: (256, 136),
    24: (1, 1),
    25: (1, 2),
    26: (1, 4),
    29: (256, 56),
    30: (1, 2),
    34: (256, 54),
    35: (256, 66),
    39: (32, 17),
    40: (64, 36),
    43: (1, 1),
}


class Header(TypedDict):
    metadata: dict[str, Any]
    """A long array stands as {"length": N}."""
    part_bytes: dict[str, int]
    """Bytes by tensor name."""


class _Cursor:
    def __init__(self, read: ReadRange, size: int, name: str) -> None:
        self._read, self.size, self.name = read, size, name
        self._piece, self._start, self.position = b"", 0, 0

    def cut_short(self) -> ModelError:
        return ModelError(f"{self.name} is cut short at {format_size(self.size)}; download it again.")

    def damaged(self, what: str) -> ModelError:
        return ModelError(f"{self.name} has a damaged header ({what}); download it again.")

    def _load(self, length: int) -> int:
        """Make the next bytes available, and give their offset in the piece."""
        if self.position + length > self._start + len(self._piece):
            if self.position + length > self.size:
                raise self.cut_short()
            self._start, self._piece = self.position, self._read(self.position, max(length, _PIECE))
            if len(self._piece) < length:
                raise self.cut_short()
        return self.position - self._start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        length = struct.calcsize("<" + layout)
        offset = self._load(length)
        self.position += length
        return struct.unpack_from("<" + layout, self._piece, offset)

    def count(self, limit: int, what: str, layout: str = "Q") -> int:
        (number,) = self.unpack(layout)
        if number > limit:
            raise self.damaged(f"{number} {what}, where the limit is {limit}")
        return int(number)

    def text(self) -> str:
        length = self.count(MAX_STRING_BYTES, "bytes in one string")
        kept = min(length, _LONGEST_KEPT_TEXT)
        raw: bytes = self.unpack(f"{kept}s")[0]
        self.position += length - kept
        return raw.decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        length_at = struct.Struct("<Q").unpack_from
        while count:
            offset, last = self._load(8), len(self._piece) - 8
            piece = self._piece
            while count and offset <= last:
                offset += 8 + length_at(piece, offset)[0]
                count -= 1
            self.position = self._start + offset

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        if kind != _ARRAY:
            return self.text() if kind == _STRING else self.unpack(self._scalar(kind))[0]
        (kind,) = self.unpack("I")
        length = self.count(MAX_ARRAY_ITEMS, "items in one array")
        if kind == _STRING:
            self.skip_strings(length)
        elif length <= MOST_LAYERS:
            return list(self.unpack(f"{length}{self._scalar(kind)}"))
        else:
            self.position += length * struct.calcsize(self._scalar(kind))
        return {"length": length}

    def _scalar(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise self.damaged(f"a value of the unknown type {kind}")
        return _SCALARS[kind]


def read_header(read: ReadRange, size: int, name: str) -> Header:
    start = read(0, 64) if size else b""
    refuse_lfs_pointer(start, name)
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{name} is not a GGUF file; name a .gguf model, or download it again.")
    cursor = _Cursor(read, size, name)
    if (version := cursor.unpack("4sI")[1]) not in (2, 3):
        raise ModelError(f"{name} is GGUF version {version}; use a little-endian file of version 2 or 3.")
    tensors, keys = cursor.count(MAX_TENSORS, "tensors"), cursor.count(MAX_KEYS, "metadata keys")
    metadata = {cursor.text(): cursor.value() for _ in range(keys)}
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise cursor.damaged("its alignment is no positive number")
    return {"metadata": metadata, "part_bytes": _tensor_table(cursor, tensors, alignment)}


def shard_headers(headers: Iterable[Header]) -> list[Header]:
    """As in llama.cpp, only the first shard's metadata counts, so the others' is not kept."""
    return [{**header, "metadata": {}} if at else header for at, header in enumerate(headers)]


def refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a git-lfs pointer, not the model; run `git lfs pull` in its repository.")


def _tensor_table(cursor: _Cursor, count: int, alignment: int) -> dict[str, int]:
    parts: Counter[str] = Counter()
    end = 0
    unsized: tuple[str, int] | None = None
    for _ in range(count):
        part = cursor.text()
        *shape, kind, offset = cursor.unpack(f"{cursor.count(8, 'dimensions', 'I')}QIQ")
        # A type newer than our table takes the room up to the next tensor.
        if unsized:
            parts[unsized[0]] += max(0, offset - unsized[1])
        unsized = None if kind in _BLOCKS else (part, offset)
        values, block_bytes = _BLOCKS.get(kind, (1, 0))
        size = math.prod(shape) // values * block_bytes
        parts[part] += size
        end = max(end, offset + size)
    room = cursor.size - (round_up(cursor.position, alignment) if count else cursor.position)
    if end > room:
        raise cursor.cut_short()
    if unsized:
        parts[unsized[0]] += room - unsized[1]
    return dict(parts)
