"""The syntax of an Ollama Modelfile (parser/parser.go in Ollama)."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kvserve.core.textfile import plain_spaces

_INSTRUCTION = re.compile(
    r"(?i)(from|adapter|draft|template|system|license|renderer|parser|requires|parameter|message)\s+(.*)"
)
_OF_A_DOCKERFILE = re.compile(r"(RUN|COPY|ENV|CMD|ENTRYPOINT|WORKDIR|EXPOSE) ")


class Statement(NamedTuple):
    line: int
    instruction: str
    """In capitals, or empty for a line that is none."""
    name: str = ""
    """Of a parameter."""
    value: str | None = None
    """None where its quotes never close."""


def statements_of(text: str) -> Iterator[Statement]:
    lines = enumerate((line.strip() for line in plain_spaces(text).split("\n")), start=1)
    for number, line in lines:
        if not line or line.startswith("#"):
            continue
        if not (match := _INSTRUCTION.fullmatch(line)):
            yield Statement(number, "", value=line)
            continue
        instruction, name, value = match[1].upper(), "", match[2]
        if instruction in ("PARAMETER", "MESSAGE"):
            name, _, value = re.sub(r"\s+", " ", value, count=1).partition(" ")
        if instruction in ("PARAMETER", "FROM"):
            value = re.split(r"\s#", value)[0].rstrip() if not value.endswith('"') else value
        yield Statement(number, instruction, name.lower(), _unquoted(value, lines))


def _unquoted(value: str, lines: Iterator[tuple[int, str]]) -> str | None:
    """A value in quotes goes on to the first line that ends in the same quotes."""
    quote = next((mark for mark in ('"""', '"') if value.startswith(mark)), "")
    parts = [value.removeprefix(quote)]
    while not parts[-1].endswith(quote):
        if (following := next(lines, None)) is None:
            return None
        parts.append(following[1])
    return "\n".join(parts).removesuffix(quote)


def is_modelfile(text: str) -> bool:
    """A Dockerfile begins with FROM too, but goes on with other instructions."""
    statements = statements_of(text)
    first = next(statements, None)
    if not (first and first.instruction):
        return False
    found = {first.instruction}
    for each in statements:
        if not each.instruction and _OF_A_DOCKERFILE.match(each.value or ""):
            return False
        found.add(each.instruction)
    return "PARAMETER" in found or ("FROM" in found and found != {"FROM", ""})
