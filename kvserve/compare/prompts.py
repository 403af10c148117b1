"""The user's own prompts: plain text, or JSON Lines with optional expected strings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from kvserve.backends.contract.sampler import Messages
from kvserve.compare.texts import Question, asked
from kvserve.core.errors import UsageError
from kvserve.core.names import did_you_mean
from kvserve.core.textfile import plain_spaces, read_text
from kvserve.core.units import MIB

MAX_FILE_BYTES = 32 * MIB
MAX_PROMPTS = 1000

_KEYS = ("prompt", "messages", "expected", "name")
_OTHER_SPELLINGS = {"expect": "expected", "question": "prompt", "answer": "expected"}
_ROLES = ("system", "user", "assistant")
_EXAMPLE = '{"prompt": "What is 6 x 7?", "expected": "42"}'
# Between values: commas, comments, and the fences of a Markdown block.
_GAP = re.compile(r"(?:[\s,\u200b\ufeff]|(?:#|//|```)[^\n]*)*")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
# Outside strings: pasted spaces, and a comma before a closing bracket.
_STRING_OR_SLIP = re.compile(r'"(?:[^"\\\n]|\\.)*"|[\xa0\u2007\u2009\u202f]|,(?=\s*[]}])')


def read_prompts(source: str) -> list[Question]:
    text, name = read_text(source, MAX_FILE_BYTES), "<stdin>" if source == "-" else source
    has_suffix = Path(source).suffix.lower() in (".jsonl", ".ndjson", ".json")
    is_json = has_suffix or _JSON_START.match(text, _after_gap(text, 0))
    questions: list[Question] = []
    for line, entry in _json_entries(text, name) if is_json else _text_entries(text):
        if len(questions) == MAX_PROMPTS:
            raise UsageError(f"{name} holds more than the limit of {MAX_PROMPTS} prompts; keep a sample")
        try:
            questions.append(_question(entry, f"prompt {len(questions) + 1}"))
        except ValueError as error:
            raise UsageError(f"{name}:{line}: {error}") from None
    if not questions:
        raise UsageError(f"{name} holds no prompt; write one on each line, as text or like {_EXAMPLE}")
    return questions


def _text_entries(text: str) -> Iterator[tuple[int, str]]:
    """One prompt a line; or, where lines of three dashes divide the file, one between each two."""
    text = plain_spaces(text)
    divider = r"(?m)^[ \t]*---[ \t]*$"
    parts = re.split(divider, text) if re.search(divider, text) else text.split("\n")
    return ((number, part.strip()) for number, part in enumerate(parts, 1) if part.strip())


def _json_entries(text: str, name: str) -> Iterator[tuple[int, object]]:
    """Values one after another, so an object may span lines. A list counts as its items."""
    text = _STRING_OR_SLIP.sub(lambda found: found[0] if len(found[0]) > 1 else " ", text)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=str, parse_int=str)
    at, line = 0, 1
    while (start := _after_gap(text, at)) < len(text):
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at').lower()} at column {error.colno}"
            raise UsageError(
                f"{name}:{error.lineno}: not JSON ({cause}); write lines like {_EXAMPLE}"
            ) from None
        except (ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise UsageError(f"{name}:{line}: {cause}") from None
        yield from ((line, item) for item in (value if isinstance(value, list) else [value]))
        line += text.count("\n", start, at)


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    entry: dict[str, object] = {}
    for written, value in pairs:
        key = written.strip().lower()
        if key in entry:
            raise ValueError(f"{key} is set twice; keep one of the two")
        entry[key] = value
    return entry


def _question(entry: object, default_name: str) -> Question:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"expected an object like {_EXAMPLE}")
    entry = {key: value for key, value in entry.items() if value is not None}
    for other, key in _OTHER_SPELLINGS.items():
        if other in entry and key not in entry:
            entry[key] = entry.pop(other)
    # Data sets carry keys of their own; only one that looks like a slip is refused.
    for key in entry.keys() - _KEYS:
        if hint := did_you_mean(key, [known for known in _KEYS if known not in entry]):
            raise ValueError(f"unknown key {key!r}{hint}")
    if ("prompt" in entry) == ("messages" in entry):
        raise ValueError(f"give either prompt or messages, as in {_EXAMPLE}")
    messages = asked(_text(entry["prompt"], "prompt")) if "prompt" in entry else _messages(entry["messages"])
    expected = entry.get("expected", [])
    wanted = [each for each in (expected if isinstance(expected, list) else [expected]) if each != ""]
    name = _text(entry.get("name") or default_name, "name").strip()
    return Question(name, messages, tuple(_text(each, "expected").strip() for each in wanted), "prompt")


def _messages(value: object) -> Messages:
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        raise ValueError('messages is a list like [{"role": "user", "content": "Hello"}]')
    roles = [str(message.get("role")).strip().lower() for message in value]
    if unknown := next((role for role in roles if role not in _ROLES), None):
        raise ValueError(f"unknown role {unknown!r}; write {', '.join(_ROLES)}")
    if roles[-1] != "user":
        raise ValueError("the last message must be the user's; put the answer under expected")
    contents = [_text(message.get("content"), "content") for message in value]
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


def _text(value: object, key: str) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{key} must be text that is not empty")
    if re.search(r"[\ud800-\udfff]", value):
        raise ValueError(f"{key} holds half of a surrogate pair; remove that \\u escape")
    return value
