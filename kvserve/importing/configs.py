"""An engine's own config file: named by a command, or given by itself."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from kvserve.backends.contract.commandline import CommandLine, command_line
from kvserve.core.errors import UsageError
from kvserve.importing import documents, engines
from kvserve.importing.flags import flags_of
from kvserve.importing.paths import on_host
from kvserve.importing.records import STEP, Place, Reading, Server, info, warning
from kvserve.importing.variables import shown, unresolved


def with_config(server: Server, reading: Reading) -> list[Server]:
    """A config file may hold several servers."""
    line, place = command_line(server.backend), server.place
    path = flags_of(server).passed.value(line.config_flag) if server.config is None else None
    if not path:
        return [server]
    if line.config_is_ini and line.model(flags_of(server).passed):
        note = info(f"With a model on its command line, {line.backend.title} does not read {shown(path)}.")
        return [replace(server, config=(), place=place.noting(note))]
    outside, name = on_host(path, place), posixpath.basename(path)
    text = place.files.get(path) or (reading.neighbour(outside) if outside else None)
    # A copy of another machine's files has them side by side.
    if text is None and name != posixpath.basename(reading.source) and (text := reading.neighbour(name)):
        server = replace(server, place=place.noting(info(f"{name} was read from the input's folder.")))
    if text is None:
        note = warning(
            f"{shown(path)} is not here, so its settings are neither imported nor checked, and kvserve's "
            "own flags would override them. Import where that file is, or import the file itself."
        )
        return [replace(server, place=place.noting(note))]
    if line.config_is_ini:
        config: Any = documents.ini_sections(text, shown(path), reading)
    else:
        config = next(documents.yaml_documents(text, shown(path)), {})
    if not isinstance(config, dict):
        raise UsageError(f"{shown(path)}: expected keys named like {line.backend.title}'s flags")
    return list(_servers(line, config, server)) or [server]


def config_servers(config: Mapping[str, Any], reading: Reading, *, is_ini: bool = False) -> list[Server]:
    reading.spend(1000 * STEP)  # each key is tried on every flag of every engine
    lines = [line for line in engines.command_lines() if line.config_is_ini == is_ini]
    if not is_ini and _is_for_another_tool(config):
        return []
    if reading.backend:
        lines = [line for line in lines if line.backend.name == reading.backend]
    fits = {line: engines.engines_with_flags(_names(line, config)) for line in lines}
    lines = [line for line, best in fits.items() if line in best or (best and reading.backend)]
    if len(lines) > 1:
        choices = " or ".join(f"--backend {line.backend.name}" for line in lines)
        raise UsageError(f"{reading.source}: these settings fit more than one engine; add {choices}")
    return [
        server
        for line in lines
        for server in _servers(line, config, Server(line.backend.name, (), Place("config")))
    ]


def _is_for_another_tool(config: Mapping[str, Any]) -> bool:
    """No engine has a flag in camel case, and only flags such as --compilation-config take a mapping."""
    nested = [key for key, value in config.items() if isinstance(value, dict)]
    return "model" in nested or nested == list(config) or any(re.match("[a-z]+[A-Z]", key) for key in config)


def _names(line: CommandLine, config: Mapping[str, Any]) -> list[str]:
    keys = (key for _, settings in line.servers_in(config)[:20] for key in settings)
    spelt = (line.setting_words(key, "1")[0] if line.config_is_ini else f"--{key}" for key in keys)
    return list(dict.fromkeys(spelt))


def _servers(line: CommandLine, config: Mapping[str, Any], server: Server) -> Iterator[Server]:
    for name, settings in line.servers_in(config):
        words = tuple(word for key, value in settings.items() for word in _words(line, key, value))
        place = replace(server.place, label=f"model {name}", name=name) if name else server.place
        found = replace(server, config=words, place=place)
        yield _routed(found, name) if line.config_is_ini else found


def _routed(server: Server, name: str | None) -> Server:
    """One model of llama-server's router. A preset that names no file is for one in --models-dir."""
    notes = [info("A profile is one model, so the router's settings for loading and unloading are left out.")]
    passed, words = flags_of(server).passed, server.config or ()
    if name and not command_line(server.backend).model(passed):
        folder = passed.value("--models-dir") or unresolved("$MODELS_DIR")
        words = ("--model", posixpath.join(folder, f"{name}.gguf"), *words)
        notes.append(warning(f"The preset names no file. If {name} is a folder, drop .gguf.", "model.gguf"))
    return replace(server, config=words, place=server.place.noting(*notes))


def _words(line: CommandLine, key: str, value: object) -> list[str]:
    if value is None or value == []:
        return []
    if isinstance(value, list):
        name = line.flag_for(key)
        if name not in line.grammar or line.grammar.by_name[name].arity != "1":
            return [name, *map(_value_word, value)]
    return line.setting_words(key, _value_word(value))


def _value_word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(_typed(value), ensure_ascii=False)


def _typed(value: object) -> object:
    """YAML is read with every scalar as text, and JSON values need their numbers back."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    literal = r"true|false|-?(0|[1-9]\d{0,18})(\.\d{1,30})?(e[-+]?\d{1,2})?"
    if isinstance(value, str) and re.fullmatch(literal, value.lower(), re.ASCII):
        return json.loads(value.lower())
    return value
