"""Find the servers in a text, whatever its format."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from kvserve.core.errors import KvserveError, UsageError
from kvserve.core.textfile import plain_spaces
from kvserve.importing import documents
from kvserve.importing.compose import compose_servers
from kvserve.importing.configs import config_servers, with_config
from kvserve.importing.documents import mapping, text_of, texts
from kvserve.importing.kubernetes import kubernetes_servers
from kvserve.importing.lexer import ShellError, dialect_of
from kvserve.importing.llama_swap import swap_servers
from kvserve.importing.records import Place, Reading, Server
from kvserve.importing.scripts import Script, servers_of
from kvserve.importing.services import dockerfile_servers, unit_servers
from kvserve.importing.variables import Variables, unresolved

MAX_SERVERS = 1000

_FENCED = re.compile(r"(?m)^[ \t]*+(?:```|~~~)[\w ]*+$")
_MANIFEST_KEY = re.compile(r"(?m)^(services|apiVersion|kind|models|macros):")
_PROFILE_KEYS = ("backend", "backends", "kv_cache", "extends", "context")


def servers_in_text(text: str, reading: Reading) -> list[Server]:
    if not text.strip():
        raise UsageError(f"{reading.source} is empty; paste a launch command, or name a file that holds one")
    # Of a Markdown page only the code counts, and one block may set what the next one uses.
    blocks = [textwrap.dedent(block) for block in _FENCED.split(text)[1::2]] or [text]
    data = [block for block in blocks if _format_of(block) != "shell"]
    script = "\n".join(block for block in blocks if _format_of(block) == "shell")
    return _completed([server for block in (script, *data) for server in _servers(block, reading)], reading)


def servers_in_words(words: Sequence[str], reading: Reading) -> list[Server]:
    """A command that the user's shell has already split and expanded."""
    return _completed(list(servers_of(words, Place("command"), reading)), reading)


def _completed(found: list[Server], reading: Reading) -> list[Server]:
    if not found:
        raise UsageError(
            f"{reading.source} starts no vLLM, SGLang, llama-server or llama-cpp-python server that kvserve "
            "can tell; paste the command itself, or name the engine with --backend"
        )
    servers: list[Server] = []
    for server in found:
        servers += with_config(server, reading)
        if max(len(found), len(servers)) > MAX_SERVERS:
            raise UsageError(f"{reading.source} holds more than {MAX_SERVERS} servers; paste just the one")
    if reading.backend and not any(server.backend == reading.backend for server in servers):
        raise UsageError(
            f"{reading.source} starts {servers[0].backend}, not {reading.backend}; "
            f"to move it, pipe the profile into `kvserve render - --backend {reading.backend}`"
        )
    return [server for server in servers if reading.backend in (None, server.backend)]


def _format_of(text: str) -> str:
    lines = (line.strip() for line in plain_spaces(text).split("\n"))
    meaningful = [line for line in lines if line and not line.startswith(("#", ";"))]
    first = meaningful[0][:200] if meaningful else ""
    if re.match(r"\[(Unit|Service)\]|ExecStart=", first):
        return "unit"
    if re.match(r"(FROM|ARG|CMD|ENTRYPOINT) ", first):
        return "dockerfile"
    if re.fullmatch(r"\[[^\s\]\"',]+\](\s*[;#].*)?|version *= *\d+", first):
        return "ini"
    is_yaml = re.match(r"""---|%YAML|\{\s*("|$)|\[\s*("|$)|(- )?["']?[\w.-]+["']? ?:(\s|$)""", first)
    return "yaml" if is_yaml else "shell"


def _servers(text: str, reading: Reading) -> list[Server]:
    match _format_of(text):
        case "unit":
            return list(unit_servers(plain_spaces(text), reading))
        case "dockerfile":
            return dockerfile_servers(plain_spaces(text), reading)
        case "ini":
            return config_servers(documents.ini_sections(text, reading.source), reading, is_ini=True)
        case "shell":
            return _script_servers(text, reading)
    # "Command:" above a command looks like YAML too.
    is_manifest = _MANIFEST_KEY.search(text) or re.search(r"(?m)^[ \t-]*+(image|cmd|command|args):", text)
    try:
        data = list(documents.yaml_documents(text, reading.source))
    except KvserveError:
        if is_manifest or not (found := _script_servers(text, reading)):
            raise
        return found
    return list(_document_servers(data, reading)) or ([] if is_manifest else _script_servers(text, reading))


def _script_servers(text: str, reading: Reading) -> list[Server]:
    if inline := re.fullmatch(r"`([^`]+)`", text.strip()):
        text = inline[1]
    dialect = dialect_of(text)
    if found := Script(Place(""), reading).servers(text, dialect):
        return found
    try:
        return Script(Place(""), reading).servers(text, dialect, root_prompts=True)
    except ShellError:
        return []


def _document_servers(data: list[Any], reading: Reading) -> Iterator[Server]:
    manifests = []
    for document in data:
        top = mapping(document)
        entries = [mapping(entry) for entry in top.values()]
        if "services" in top:
            yield from compose_servers(top, mapping(top, "services"), reading)
        elif any("cmd" in mapping(model) for model in mapping(top, "models").values()):
            yield from swap_servers(top, reading)
        elif any("cmd" in entry for entry in entries):
            yield from swap_servers({"models": top}, reading)
        elif "argv" in top:
            yield from _rendered(top, reading)
        elif texts(document) == document:
            yield from servers_of(document, Place("command"), reading)
        elif not top or top.keys() & {"kind", "items", "spec", "containers", "args", "env"}:
            manifests.append(document)
        elif top.keys() & {"image", "command", "entrypoint"}:
            yield from compose_servers({}, {"server": top}, reading)
        elif any(entry.keys() & {"image", "command"} for entry in entries):
            yield from compose_servers({}, top, reading)
        elif "model" in top and top.keys() & _PROFILE_KEYS:
            raise UsageError(f"{reading.source} is already a profile; give it to `kvserve check`")
        else:
            yield from config_servers(top, reading)
    yield from kubernetes_servers(manifests, reading)


def _rendered(launch: dict[str, Any], reading: Reading) -> Iterator[Server]:
    """What `kvserve render --json` prints."""
    env = {name: text_of(value) for name, value in mapping(launch, "env").items()}
    env |= {name: unresolved(f"${source}") for name, source in mapping(launch, "env_from").items()}
    files = {
        name: Variables(reading).expand(text_of(text)) for name, text in mapping(launch, "files").items()
    }
    return servers_of(texts(launch["argv"]), replace(Place("argv"), env=env, files=files), reading)
