"""The kinds of value that a profile holds. Each takes text as typed, or the Python value."""

import re
import shlex
from collections.abc import Callable
from typing import Any, NamedTuple

from kvserve.core import engines, names, releases, units

Parser = Callable[[object], object]

HUB_GGUF = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w./-]+)?", re.ASCII)
OLLAMA = "ollama:"
"""Before the name of a model in Ollama's store."""

_YES = ("true", "yes", "on", "y", "1", "enabled")
_NO = ("false", "no", "off", "n", "0", "disabled")
_MOST_LAYERS = 4096
_NUMBER_OR_TEXT = {"type": ["number", "string"]}


class Kind(NamedTuple):
    parse: Parser
    """Raises ValueError with what to write."""
    json_schema: dict[str, Any]


def _kind(parse: Parser, json_schema: dict[str, Any], *, scalar: bool = True) -> Kind:
    def validate(value: object) -> object:
        if scalar and isinstance(value, list | dict):
            found = "list" if isinstance(value, list) else "mapping"
            raise ValueError(f"expected a single value, not a {found}")
        return parse(value)

    return Kind(validate, json_schema)


def _word(value: object) -> str:
    return re.sub(r"[\s_]+", "-", str(value).strip().lower())


def _suggesting(*words: object) -> dict[str, Any]:
    """Editors offer the words, and still accept the other spellings that kvserve does."""
    return {"anyOf": [{"enum": list(words)}, {"type": ["string", "number", "boolean"]}]}


def choice(*words: str, otherwise: Parser | None = None, off: str | None = None) -> Kind:
    """One of the words; `off` is the word that no and false mean."""

    def parse(value: object) -> object:
        word = _word(value)
        if word in words:
            return word
        if off and word in _NO:
            return off
        if "on" in words and word in _YES:
            return "on"
        if otherwise is None:
            raise ValueError(f"{value!r} is not allowed{names.did_you_mean(word, words)}; write {listed}")
        try:
            return otherwise(value)
        except ValueError as error:
            raise ValueError(f"{error}, or {listed}") from None

    listed = " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))
    return _kind(parse, _suggesting(*words))


def whole(minimum: int, maximum: int = units.GIB) -> Kind:
    def parse(value: object) -> int:
        try:
            number = units.parse_tokens(value, minimum)
        except ValueError:
            number = None
        if number is None or number > maximum:
            limits = f"from {minimum} to {maximum}" if maximum < units.GIB else f"of {minimum} or more"
            raise ValueError(f"{value!r} is not allowed; write a whole number {limits}")
        return number

    return _kind(parse, {"type": ["integer", "string"]})


def above(limit: float, parse: Callable[[object], float], example: str) -> Callable[[object], float]:
    def checked(value: object) -> float:
        number = parse(value)
        if number <= limit:
            raise ValueError(f"{value!r} is too small; write it like {example}")
        return number

    return checked


def parse_switch(value: object) -> bool:
    if _word(value) not in _YES + _NO:
        raise ValueError(f"{value!r} is neither on nor off; write true or false")
    return _word(value) in _YES


def parse_text(value: object) -> str:
    text = str(value).strip()
    if not text:
        raise ValueError("is empty; write a value or remove the key")
    return _verbatim(text)


def _verbatim(value: object) -> str:
    if isinstance(value, list | dict) or value is None:
        raise ValueError("each item must be text; put JSON and other special text in single quotes")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("holds a character that no command line can carry; remove it")
    return text


def _matching(pattern: str, advice: str) -> Parser:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, parse_text(value)):
            raise ValueError(advice)
        return parse_text(value)

    return parse


def _items(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [word for item in items for word in re.split(r"[,\s]+", _verbatim(item)) if word]


def _words(value: object) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(map(_verbatim, value))
    try:
        return tuple(shlex.split(_verbatim(value)))
    except ValueError as error:
        raise ValueError(f"{str(error).lower()}; write a list such as [--flag, value]") from None


def _environment(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("expected names and values; write it like {NAME: value}")
    for name in value:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(f"{name!r} is not a variable's name; use letters, digits and _")
    return {name: _verbatim(text) for name, text in value.items()}


def _adapters(value: object) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("expected names and places; write it like {sql: ./lora/sql}")
    for name, place in value.items():
        if not re.fullmatch(r"[^\s=,]+", name) or isinstance(place, list | dict):
            raise ValueError(
                f"{name!r} needs one word as its name and one place; write it like sql: ./lora/sql"
            )
    return {name: parse_text(place) for name, place in value.items()}


def looks_like_gguf(text: str) -> bool:
    """A file's name, or a repository with a quantization or the usual suffix."""
    is_repo = HUB_GGUF.fullmatch(text) and (":" in text or text.lower().endswith("-gguf"))
    return text.lower().endswith(".gguf") or bool(is_repo)


def _gpus(value: object) -> tuple[int | str, ...]:
    items = _items(value)
    if [item.lower() for item in items] in ([], ["none"], ["cpu"]):
        return ()
    for item in items:
        if not re.fullmatch(r"\d{1,4}|(?i:GPU|MIG)-[\w/-]+", item, re.ASCII):
            raise ValueError(f"{item!r} is no GPU index or UUID; write it like [0, 1], or none for the CPU")
    chosen = tuple(int(item) if item.isdigit() else item for item in items)
    if len(set(chosen)) < len(chosen):
        raise ValueError("names a GPU twice; list each one once")
    return chosen


def _layer_numbers(value: object) -> tuple[int, ...]:
    numbers: set[int] = set()
    for item in _items(value):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4})(?:/([1-9]\d{0,3}))?)?", item, re.ASCII)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(
                f"{item!r} is no layer number; write it like 3, 0-11, or 0-22/2 for every second"
            )
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1)))
    return tuple(sorted(numbers))


def _skipped_layers(value: object) -> tuple[int | str, ...]:
    items = [item for item in _items(value) if _word(item) != "none"]
    numbered = [item for item in items if _word(item) != "sliding-window"]
    try:
        numbers = _layer_numbers(numbered)
    except ValueError as error:
        raise ValueError(f"{error}, or sliding_window") from None
    return ("sliding_window", *numbers) if len(numbered) < len(items) else numbers


def _dtype(value: object) -> str:
    try:
        name = names.parse_precision(value)
    except ValueError:
        name = None
    if name not in ("bf16", "f16", "f32"):
        raise ValueError(f"{value!r} is not allowed; write bf16, f16 or f32")
    return name


def _host(value: object) -> str:
    host = parse_text(value).removeprefix("[").removesuffix("]")
    if not re.fullmatch(r"\w[\w.-]{0,252}|[0-9a-fA-F.]*(:[0-9a-fA-F.]*){2,7}(%\w+)?", host, re.ASCII):
        raise ValueError(f"{value!r} is no address; write it like 127.0.0.1 or 0.0.0.0, with no port")
    return host


_LIST_OR_TEXT = {"type": ["array", "string", "integer"]}
TEXT = _kind(parse_text, {"type": "string"})
SWITCH = _kind(parse_switch, {"type": ["boolean", "string"]})
COUNT = whole(1)
LAYER_COUNT = whole(1, _MOST_LAYERS)
SIZE = _kind(units.parse_size, _NUMBER_OR_TEXT)
ROOM = _kind(above(0, units.parse_size, "8GiB"), _NUMBER_OR_TEXT)
DURATION = _kind(above(0, units.parse_duration, "30s"), _NUMBER_OR_TEXT)
FRACTION = _kind(units.parse_fraction, _NUMBER_OR_TEXT)
FACTOR = _kind(above(1, units.parse_number, "4"), _NUMBER_OR_TEXT)
BACKEND = _kind(engines.parse_backend, _suggesting("auto", *engines.BACKENDS))
RELEASE = _kind(lambda value: releases.release(str(value)), _NUMBER_OR_TEXT)
PRECISION = _kind(names.parse_precision, _suggesting("auto", *names.PRECISION_CLASSES, *names.NOMINAL_BITS))
DTYPE = _kind(_dtype, _suggesting("bf16", "f16", "f32"))
HOST = _kind(_host, {"type": "string"})
NAME = _kind(
    _matching(r"\w[\w.-]{0,99}", "use up to 100 letters, digits, dots, hyphens and underscores"),
    {"type": "string"},
)
VARIABLE = _kind(
    _matching(r"(?a)[A-Za-z_]\w*", "write the name of the variable that holds the key, such as MY_KEY"),
    {"type": "string"},
)
WORDS = _kind(_words, {"type": ["array", "string"]}, scalar=False)
ENVIRONMENT = _kind(_environment, {"type": "object"}, scalar=False)
ADAPTERS = _kind(_adapters, {"type": "object"}, scalar=False)
CODES = _kind(lambda value: tuple(map(_word, _items(value))), {"type": ["array", "string"]}, scalar=False)
GPUS = _kind(_gpus, _LIST_OR_TEXT, scalar=False)
LAYER_NUMBERS = _kind(_layer_numbers, _LIST_OR_TEXT, scalar=False)
SKIPPED_LAYERS = _kind(_skipped_layers, _LIST_OR_TEXT, scalar=False)
