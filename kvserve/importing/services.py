"""Two more homes of a command: a systemd unit and a Dockerfile."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from kvserve.importing import docker
from kvserve.importing.documents import texts
from kvserve.importing.lexer import split_words
from kvserve.importing.records import Container, Place, Reading, Server, warning
from kvserve.importing.scripts import container_servers, servers_of
from kvserve.importing.variables import Variables, is_unresolved, passed_variable, unresolved

_SPECIFIERS = {"%h": "~", "%%": "%"}


def _lines(text: str) -> list[str]:
    return re.sub(r"\\[ \t]*+\n", " ", re.sub(r"(?m)^[ \t]*+[#;].*\n", "", text)).split("\n")


def unit_servers(text: str, reading: Reading) -> Iterator[Server]:
    settings: dict[str, list[str]] = {}
    for line in _lines(text):
        key, _, value = line.partition("=")
        value = re.sub(
            "%[%A-Za-z]", lambda mark: _SPECIFIERS.get(mark[0], unresolved(mark[0])), value.strip()
        )
        # An empty value resets the list, as a drop-in does before it gives its own.
        settings[key.strip()] = [*settings.get(key.strip(), []), value] if value else []
    files = [path.lstrip("-") for path in settings.get("EnvironmentFile", [])]
    env, notes = docker.env_files(files, Place(""), reading)
    entries = [word for line in settings.get("Environment", []) for word in split_words(line)]
    env = dict(passed_variable(entry, {}) for entry in entries) | env
    if settings.get("ExecStartPre"):
        notes.append(warning("The unit's ExecStartPre steps are not imported."))
    place = Place(
        "ExecStart", None, env, "".join(settings.get("WorkingDirectory", [])[-1:]), notes=tuple(notes)
    )
    variables = Variables(reading, dict(env))
    for line in settings.get("ExecStart", []):
        words: list[str] = []
        for word in split_words(line.lstrip("-@+!:")):
            value = variables.expand(word)
            # systemd splits a bare $NAME into words, and never ${NAME}.
            words += (
                split_words(value) if re.fullmatch(r"\$\w+", word) and not is_unresolved(value) else [value]
            )
        yield from servers_of(words, place, reading)


def dockerfile_servers(text: str, reading: Reading) -> list[Server]:
    variables = Variables(reading)
    env: dict[str, str] = {}
    last: dict[str, str] = {}
    for line in _lines(text):
        instruction, _, value = line.strip().partition(" ")
        last[instruction.upper()] = value = value.strip()
        if instruction.upper() in ("ENV", "ARG") and (words := split_words(variables.expand(value))):
            pairs = words if "=" in words[0] or len(words) == 1 else [f"{words[0]}={' '.join(words[1:])}"]
            assigned = dict(passed_variable(pair, variables.values) for pair in pairs)
            variables.values |= assigned
            env |= assigned if instruction.upper() == "ENV" else {}
    image = next((word for word in variables.expand(last.get("FROM", "")).split() if word[0] != "-"), "")
    notes = (warning("The Dockerfile's RUN steps are not imported."),) if "RUN" in last else ()
    place = Place("Dockerfile", None, env, last.get("WORKDIR", ""), Container(image), notes=notes)
    entrypoint = _instruction_words(last["ENTRYPOINT"]) if "ENTRYPOINT" in last else None
    return container_servers(
        docker.Launch(place, entrypoint, _instruction_words(last.get("CMD", ""))), reading
    )


def _instruction_words(value: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        return [word.replace("\0", "") for word in texts(json.loads(value))]
    return ["sh", "-c", value] if value else []
