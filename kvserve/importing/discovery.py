"""Find the servers in a text, whatever its format."""

import re
import textwrap
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kvserve.core.errors import KvserveError, UsageError
from kvserve.core.textfile import plain_spaces
from kvserve.importing import documents
from kvserve.importing.configs import config_servers, with_config
from kvserve.importing.documents import UnknownKindError, mapping
from kvserve.importing.engines import OLLAMA_PROGRAM
from kvserve.importing.lexer import ShellError, dialect_of
from kvserve.importing.manifests import RENDER_IT, document_servers, refuse_unknown
from kvserve.importing.modelfile import is_modelfile
from kvserve.importing.ollama import SERVER_FILES, ollama_servers
from kvserve.importing.records import Place, Reading, Server, info
from kvserve.importing.scripts import Script, servers_of
from kvserve.importing.services import dockerfile_servers, unit_servers

MAX_SERVERS = 1000

_FENCED = re.compile(r"(?m)^[ \t]*+(?:```|~~~)[\w ]*+$")
_SECTION = re.compile(r"\[[^\s\]\"',]+\](\s*[;#].*)?|\[\w[^\]\"',]*\]")
# A key that manifests have, or any key in lower case with keys below it.
_MANIFEST_KEY = re.compile(
    r"(?m)^(services|apiVersion|kind|models|macros|[ \t-]*+(image|cmd|command|args)"
    r"|[a-z][\w-]*+: *+\n[ \t-]++[\w-]++):"
)


def servers_in_text(text: str, reading: Reading) -> list[Server]:
    if not text.strip():
        raise UsageError(f"{reading.source} is empty; paste a launch command, or name a file that holds one")
    # Of a Markdown page only the code counts, and one block may set what the next one uses.
    fenced = [] if is_modelfile(text) else _FENCED.split(text)[1::2]
    blocks = [(_format_of(block), block) for block in list(map(textwrap.dedent, fenced)) or [text]]
    script = "\n".join(block for kind, block in blocks if kind == "shell")
    found, refusals = [], []
    for block in (script, *(block for kind, block in blocks if kind not in ("shell", "modelfile"))):
        try:
            found += _servers(block, reading)
        except UnknownKindError as refusal:
            refusals.append(refusal)
    modelfiles = [block for kind, block in blocks if kind == "modelfile"]
    if refusals and not (found or modelfiles):
        raise refusals[0]
    return _completed(found, reading, modelfiles)


def servers_in_words(words: Sequence[str], reading: Reading) -> list[Server]:
    """A command that the user's shell has already split and expanded."""
    return _completed(list(servers_of(words, Place("command"), reading)), reading)


def _ollama_places(servers: list[Server]) -> list[Place]:
    return [server.place for server in servers if server.program == OLLAMA_PROGRAM]


def _ollama_beside(reading: Reading) -> list[Place]:
    for name in SERVER_FILES:
        with suppress(KvserveError):
            places = _ollama_places(_servers(reading.neighbour(name) or "", replace(reading, source=name)))
            if places:
                note = info(f"The server's settings are those of {name} in the input's folder.")
                return [place.noting(note) for place in places]
    return []


def _completed(found: list[Server], reading: Reading, modelfiles: Sequence[str] = ()) -> list[Server]:
    daemons = _ollama_places(found)
    found = [server for server in found if server.program != OLLAMA_PROGRAM]
    if modelfiles or (daemons and not found):
        found += ollama_servers(modelfiles, daemons or _ollama_beside(reading), reading)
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
    if is_modelfile(text):
        return "modelfile"
    if re.match(r"(FROM|ARG|CMD|ENTRYPOINT) ", first):
        return "dockerfile"
    is_versioned = len(meaningful) > 1 and re.match(r"(?i)version *=", first)
    if _SECTION.fullmatch(meaningful[1][:200] if is_versioned else first):
        return "ini"
    is_yaml = re.match(r"""---|\{\{|%YAML|\{\s*("|$)|\[\s*("|$)|(- )?["']?[\w.-]+["']? ?:(\s|$)""", first)
    return "yaml" if is_yaml else "shell"


def _servers(text: str, reading: Reading) -> list[Server]:
    match _format_of(text):
        case "unit":
            is_drop_in = "OLLAMA_" in text and "ExecStart" not in text
            return list(unit_servers(plain_spaces(text) + "\nExecStart=ollama serve" * is_drop_in, reading))
        case "dockerfile":
            return dockerfile_servers(plain_spaces(text), reading)
        case "ini":
            return config_servers(documents.ini_sections(text, reading.source, reading), reading, is_ini=True)
        case "shell":
            return _script_servers(text, reading)
    # "Command:" above a command looks like YAML too.
    is_manifest = _MANIFEST_KEY.search(text)
    try:
        data = list(documents.yaml_documents(text, reading.source))
    except KvserveError:
        if re.search(r"\{\{-?\s*(\$?\.Values|\.Release|include |if |range )", text):
            raise UnknownKindError(f"{reading.source} is a Helm template; {RENDER_IT}") from None
        if is_manifest or not (found := _script_servers(text, reading)):
            raise
        return found
    if found := list(document_servers(data, reading)):
        return found
    if not is_manifest and all(map(_is_labelled_text, data)):
        return _script_servers(text, reading)
    refuse_unknown(data, reading)
    return []


def _is_labelled_text(document: Any) -> bool:
    """As in a bug report, whose labels begin with a capital or stand alone."""
    top = mapping(document)
    is_flat = not any(isinstance(value, dict | list) for value in top.values())
    return isinstance(document, str) or (
        bool(top) and is_flat and (len(top) == 1 or next(iter(top))[:1].isupper())
    )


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
