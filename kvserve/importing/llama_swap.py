"""The models of a llama-swap config."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from kvserve.core.errors import UsageError
from kvserve.importing.documents import mapping, text_of, texts
from kvserve.importing.lexer import split_words
from kvserve.importing.records import MAX_NESTING, Place, Reading, Server, info
from kvserve.importing.scripts import servers_of
from kvserve.importing.variables import passed_variable, unresolved

_MACRO = re.compile(r"\$\{([\w.-]{1,100})\}")


def swap_servers(document: Mapping[str, Any], reading: Reading) -> Iterator[Server]:
    found = {
        name: list(_model_servers(name, mapping(model), mapping(document, "macros"), reading))
        for name, model in mapping(document, "models").items()
    }
    unknown = [name for name, servers in found.items() if not servers]
    note = info(f"These models start no engine that kvserve knows, and are left out: {', '.join(unknown)}.")
    for server in chain.from_iterable(found.values()):
        yield replace(server, place=server.place.noting(note)) if unknown else server


def _model_servers(
    name: str, model: dict[str, Any], shared_macros: dict[str, Any], reading: Reading
) -> Iterator[Server]:
    macros = shared_macros | mapping(model, "macros") | {"MODEL_ID": name}
    reading.spend(len(macros))
    entries = (_expand(entry, macros, reading) for entry in texts(model.get("env")))
    place = Place(f"model {name}", name, dict(passed_variable(entry, {}) for entry in entries))
    command = _expand(text_of(model.get("cmd")), macros, reading)
    if unresolved("$PORT") in command:
        note = info("llama-swap picks ${PORT} itself, so the profile leaves it unset.")
        place = replace(place, supplied=("$PORT",)).noting(note)
    if others := [key for key in model if key not in ("cmd", "env", "macros")]:
        place = place.noting(info(f"These settings are llama-swap's own: {', '.join(others)}."))
    return servers_of(split_words(command), place, reading)


def _expand(text: str, macros: Mapping[str, Any], reading: Reading, depth: int = 0) -> str:
    def value(reference: re.Match[str]) -> str:
        name = reference[1]
        if name not in macros:
            return "~" if name == "env.HOME" else unresolved(f"${name.removeprefix('env.')}")
        if depth > MAX_NESTING:
            raise UsageError(f"{reading.source}: the macro {name} contains itself; write its value out")
        return _expand(text_of(macros[name]), macros, reading, depth + 1)

    reading.spend(len(text) + 50)
    return _MACRO.sub(value, re.sub(r"(?m)^[ \t]*+#.*", "", text))
