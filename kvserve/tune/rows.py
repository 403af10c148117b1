"""One row of a trace, in any format. No message quotes a prompt."""

import json
import math
import re
import zlib
from array import array
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from kvserve.core.units import ceil_div
from kvserve.tune.prefixes import BYTES_PER_TOKEN, Content

MOST_TOKENS = 2**24
_MOONCAKE_BLOCK, _BAILIAN_BLOCK = 512, 16
_NAMES = {
    "prompt_tokens": (
        *("inputlength", "contexttokens", "requesttokens"),
        *("prompttokens", "inputtokens", "promptlen", "numprefilltokens"),
    ),
    "output_tokens": (
        *("outputlength", "generatedtokens", "responsetokens"),
        *("completiontokens", "outputtokens", "outputlen", "numdecodetokens"),
    ),
    "hash_ids": ("hashids",),
    "chat_id": ("chatid",),
    "block_size": ("blocksize",),
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names}
_WRAPPERS = ("request", "body", "request_body", "response", "usage")
_WHOLE = re.compile(r"\+?(\d{1,3}(?:([,.'\u2019\s])\d{3})(?:\2\d{3})*|\d{1,12})(?:[.,]0{1,2})?")
_MARKUP = b"\0" * 2 * BYTES_PER_TOKEN
"""A chat template puts a few tokens on either side of a message."""


class BadRow(Exception):
    """The cause and the fix. The reader adds the file and the line."""


class Row(NamedTuple):
    prompt: int
    output: int | None
    content: Content | None = None
    time: float | None = None
    is_estimate: bool = False
    """The prompt is a text whose tokens were not counted."""
    is_limit: bool = False
    """The output is the most that was asked for."""


@lru_cache(maxsize=1024)
def field_of(name: str) -> str:
    """One name for what the formats call by several, in any case and with any spaces."""
    return _FIELDS.get(re.sub(r"[\W_]", "", name).lower(), name.strip().lower())


def count(value: object, what: str) -> int:
    """A whole number, also as a spreadsheet writes it: 1,024 or 1024.0."""
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip().lstrip("'"))):
        value = int(re.sub(r"\D", "", match[1]))
    if type(value) is float and value.is_integer():
        value = int(value)
    if value is None or value == "":
        raise BadRow(f"the {what} is missing; add it, or delete the row")
    if type(value) is not int or not 0 <= value <= MOST_TOKENS:
        shown = f" {value!r}" if re.fullmatch(r"[-+\d.,e ]{1,20}", str(value)) else ""
        raise BadRow(f"the {what}{shown} is no whole number from 0 to {MOST_TOKENS:,}; correct it")
    return value


def read_row(entry: object, block: int | None) -> Row:
    if not isinstance(entry, dict):
        raise BadRow("it is no JSON object; write one object for each request")
    fields = _flattened(entry)
    time = fields.get("timestamp")
    time = time if isinstance(time, int | float) and -math.inf < time < math.inf else None
    asked = fields.get("max_completion_tokens") or fields.get("max_tokens") or fields.get("max_output_tokens")
    is_limit = "output_tokens" not in fields and asked not in (None, -1)
    written = asked if is_limit else fields.get("output_tokens")
    output = None if written is None else count(written, "output length")
    if "hash_ids" in fields:
        prompt = count(fields.get("prompt_tokens"), "prompt length")
        usual = _BAILIAN_BLOCK if "chat_id" in fields else _MOONCAKE_BLOCK
        block = block or count(fields.get("block_size", 0), "block size") or usual
        return Row(prompt, output, _blocks(fields["hash_ids"], prompt, block), time, is_limit=is_limit)
    content = _content(fields)
    if content and not isinstance(content.items, bytes):
        return Row(content.length, output, content, time, is_limit=is_limit)
    if content and "prompt_tokens" not in fields:
        return Row(ceil_div(content.length, BYTES_PER_TOKEN), output, content, time, True, is_limit)
    if "prompt_tokens" not in fields:
        raise BadRow("it has no input_length, messages or prompt; add one, or delete the row")
    return Row(count(fields["prompt_tokens"], "prompt length"), output, content, time, is_limit=is_limit)


def _flattened(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Batch files and gateways wrap the request, and the reply that holds its usage."""
    fields = {field_of(name): value for name, value in entry.items() if value is not None}
    for name in _WRAPPERS:
        if isinstance(fields.get(name), dict):
            fields = _flattened(fields.pop(name)) | fields
    return fields


def _blocks(hashes: object, prompt: int, block: int) -> Content:
    if not isinstance(hashes, list) or not {int, float, str}.issuperset(map(type, hashes)):
        raise BadRow("hash_ids is no list of numbers or strings; correct it")
    needed = ceil_div(prompt, block)
    if len(hashes) not in (needed, prompt // block):
        sizes = (2**power for power in range(16) if ceil_div(prompt, 2**power) == len(hashes))
        raise BadRow(
            f"{prompt:,} tokens in blocks of {block} need {needed:,} hash_ids, and it has {len(hashes):,}; "
            f"correct it, or give the trace's block size with --block-tokens {next(sizes, 'N')}"
        )
    items = array("q", map(hash, hashes))
    if len(items) < needed:
        items.append(hash((*items, prompt)))  # the last block is partial, and has no hash of its own
    return Content(items, prompt, block)


def _content(fields: Mapping[str, Any]) -> Content | None:
    prompt = next((fields[name] for name in ("messages", "prompt", "input") if name in fields), None)
    if prompt is None:
        return None
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, list) and prompt and all(type(each) is int for each in prompt):
        return Content(array("q", map(hash, prompt)), len(prompt))
    if isinstance(prompt, str):
        parts = [_text(prompt)]
    elif isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt):
        parts = [_MARKUP + _text(message) + _MARKUP for message in prompt]
    else:
        raise BadRow("its prompt is no text, list of token ids or list of messages; write one for each row")
    text = b"".join([*(_text(fields.get(name)) for name in ("tools", "system", "instructions")), *parts])
    return Content(text, len(text))


def _text(value: object) -> bytes:
    if isinstance(value, dict):
        said = _text(value.get("role")) + _text(value.get("content")) + _text(value.get("text"))
        others = {key: item for key, item in value.items() if key not in ("role", "content", "text", "type")}
        return said + b"".join(
            key.encode(errors="replace") + _text(item) for key, item in others.items() if item
        )
    if isinstance(value, list):
        return b"".join(map(_text, value))
    text = (value if isinstance(value, str) else json.dumps(value) if value else "").encode(errors="replace")
    # The bytes of an image say nothing of its tokens.
    return b"%x" % zlib.crc32(text) if text.startswith(b"data:") and b";base64," in text[:100] else text
