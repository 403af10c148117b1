"""Tell which engine a command, an image or a set of flags belongs to."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from kvserve.backends.contract.commandline import CommandLine, command_line
from kvserve.core.engines import BACKENDS
from kvserve.core.pythons import is_python
from kvserve.core.releases import Release, release
from kvserve.importing.records import Place, Server
from kvserve.importing.variables import shown

OLLAMA_PROGRAM = "ollama"
"""Marks Ollama's server, whose words `ollama.py` writes once the model is known."""

_QUERIES = ("-h", "--help", "--usage", "--version", "--list-devices")
_COMPANION = re.compile(r"(^|[-_])(router|proxy|gateway|exporter|operator|controller|(web)?ui)($|[-_])")
"""An image such as vllm-router runs beside the engine that it is named after."""


def command_lines() -> Iterator[CommandLine]:
    return map(command_line, BACKENDS)


def base_name(word: str) -> str:
    name = re.split(r"[/\\]", shown(word))[-1].lower()
    return name.removesuffix(".exe").lstrip("@")


def server_at(words: Sequence[str], at: int, place: Place) -> Server | None:
    """The server, if this word is an engine's program, or the -m before its module."""
    word, following = words[at], words[at + 1] if at + 1 < len(words) else "--"
    if base_name(word) == OLLAMA_PROGRAM and following in ("serve", "start"):
        return Server("llamacpp", (), place, OLLAMA_PROGRAM)
    for line in command_lines():
        if word == "-m" and line.module and re.fullmatch(line.module, following):
            python = words[at - 1] if at and is_python(base_name(words[at - 1])) else None
            rest = words[at + 2 :]
            rest = rest[1:] if rest and rest[0] == line.subcommand else rest
            return Server(line.backend.name, tuple(rest), place, python)
        if line.tool_command and re.fullmatch(line.tool_command, f"{base_name(word)} {following}"):
            return Server(line.backend.name, tuple(words[at + 2 :]), place)
        if re.fullmatch(line.program, base_name(word)[:200]) and "=" not in word:
            if following == line.subcommand:
                return Server(line.backend.name, tuple(words[at + 2 :]), place, word)
            if not line.subcommand and (at == 0 or following.startswith(("-", "\0"))):
                return Server(line.backend.name, tuple(words[at + 1 :]), place, word)
    return None


def only_asks(server: Server) -> bool:
    return any(word.partition("=")[0] in _QUERIES for word in server.words)


def names_model(server: Server) -> bool:
    line = command_line(server.backend)
    passed = line.grammar.split(server.words)
    is_positional = line.has_positional_model and bool(passed) and not passed[0].name
    return is_positional or bool(passed.last(*line.model_flags, line.config_flag))


def image_parts(image: str) -> tuple[str, str]:
    """The last part of the name, and the tag."""
    name, _, tag = shown(image).partition("@")[0].rpartition("/")[2].lower().partition(":")
    return name, tag


def engine_of_image(image: str) -> CommandLine | None:
    name = image_parts(image)[0][:200]
    if _COMPANION.search(name):
        return None
    return next((line for line in command_lines() if re.fullmatch(line.image, name)), None)


def release_of_image(image: str, line: CommandLine) -> Release | None:
    """A tag counts where it could be the engine's own: 25.09 is a vendor's date."""
    tagged = re.search(r"(?:^|-)(v?\d{1,3}\.\d{1,3}\.\d{1,3}|b\d{4,6})(?![\d])", image_parts(image)[1])
    if tagged and engine_of_image(image) is line:
        with suppress(ValueError):
            found, newest = release(tagged[1]), line.backend.newest
            return found if found.order[:2] <= (newest.order[0], newest.order[1] + 1) else None
    return None


def engines_with_flags(names: Sequence[str]) -> list[CommandLine]:
    """Those that know most of these flags as they are spelt, if that is more than half."""
    sample = [name[:100] for name in names[:100]]
    scores = {line: sum(_fit(name, line) for name in sample) for line in command_lines()}
    best = max(scores.values())
    return [line for line, score in scores.items() if score == best and best > len(sample) / 2]


def _fit(name: str, line: CommandLine) -> float:
    return 1 if name in line.grammar else 0.75 if line.grammar.full_name(name) else 0
