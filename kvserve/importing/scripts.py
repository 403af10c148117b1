"""Find the engine behind a command's wrappers, containers and scripts."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from kvserve.core.errors import UsageError
from kvserve.core.pythons import is_python
from kvserve.importing import docker, engines
from kvserve.importing.branches import default_servers
from kvserve.importing.lexer import POSIX, Dialect, ShellError, split_words
from kvserve.importing.records import Place, Reading, Server, info, warning
from kvserve.importing.shell import WITHOUT_EFFECT, Invocation, Shell
from kvserve.importing.syntax import parse
from kvserve.importing.variables import ASSIGNMENT, NAME, is_unresolved

_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_MENTIONS = re.compile(r"pkill|pgrep|killall|grep|which|type|man|alias|cmake|make|git|sed|awk|cp|mv|ln|chmod")
_WRAPPERS = re.compile(
    r"sudo|uvicorn|env|nohup|exec|time|setsid|nice|stdbuf|uvx?|poetry|pixi|conda|command|call|start"
)
_TAKE_A_SCRIPT = ("ssh", "tmux", "screen", "su", "sbatch", "cmd")
_MOST_LEADING_WORDS = 100


class Script:
    def __init__(self, place: Place, reading: Reading, argv: Sequence[str] = ()) -> None:
        """`argv` is $0 and the arguments. With none, the script is the text that is imported."""
        self._place, self._reading, self._argv = place.deeper(), reading, argv

    def servers(self, text: str, dialect: Dialect = POSIX, *, root_prompts: bool = False) -> list[Server]:
        reading = self._reading
        own_path = os.path.normpath(reading.folder.absolute() / reading.source.rpartition("/")[2])
        try:
            nodes, error = parse(text, reading, dialect, root_prompts=root_prompts)
            assigned = set(re.findall(rf"(?<![^\s;)])({NAME})\+?=", text))
            invocation = Invocation(self._place, self._argv or [own_path], dialect, assigned, servers_of)
            found = default_servers(lambda *how: Shell(invocation, *how).play(nodes), reading)
        except RecursionError:
            raise UsageError(f"{reading.source} is nested too deep; paste just the server's part") from None
        if error and not found:
            raise ShellError(f"{reading.source}: {error}")
        notes = [warning(f"The rest of the text was not read ({error}).")] if error else []
        is_pasted = not self._argv and not os.path.isfile(own_path)  # noqa: PTH113 (a long name raises)
        if is_pasted and re.search(r"dirname|realpath|readlink|\$\{(0|BASH_SOURCE[\[\]0]*)%", text):
            notes.append(warning("The script's own folder is taken to be this one; import the file itself."))
        return [replace(server, place=server.place.noting(*notes)) for server in found]


def servers_of(words: Sequence[str], place: Place, reading: Reading) -> Iterator[Server]:
    """Look past variables and wrappers, such as sudo or `uv run`, for an engine, a container or a shell."""
    place, program = place.deeper(), ""
    for at, word in enumerate(words[:_MOST_LEADING_WORDS]):
        name = engines.base_name(word)
        if assignment := ASSIGNMENT.fullmatch(word):
            place = replace(place, env={**place.env, assignment[1]: assignment[3]})
            reading.spend(len(place.env))
        elif server := engines.server_at(words[at:] if not program else words, at if program else 0, place):
            is_plain = not program or _WRAPPERS.fullmatch(program) or word == "-m"
            if not engines.only_asks(server) and (is_plain or engines.names_model(server)):
                note = info(f"The server was started through {program}, which is not imported.")
                is_quiet = not program or _WRAPPERS.fullmatch(program) or is_python(program)
                yield server if is_quiet else replace(server, place=place.noting(note))
                return
        elif name in docker.RUNTIMES and (verb := _run_verb(words, at)):
            if launch := docker.read_run(words[verb + 1 :], place, reading):
                yield from container_servers(launch, reading)
            return
        elif name in _SHELLS and (script := _script_after(words[at + 1 :])) is not None:
            code, *argv = words[at + 1 + script :]
            yield from Script(place, reading, argv or [word]).servers(code)
            return
        elif _is_run(word, program) and (text := docker.file_text(word, place, reading)):
            with suppress(ShellError):  # it is then named as a step that is not imported
                yield from Script(place, reading, words[at:]).servers(text)
            return
        elif program in _TAKE_A_SCRIPT and " " in word:
            yield from Script(place, reading, [program]).servers(word.removeprefix("--wrap="))
        elif not program and (WITHOUT_EFFECT.fullmatch(name) or _MENTIONS.fullmatch(name)):
            return
        if not assignment and not word.startswith("-") and (not program or _is_next_program(program, name)):
            program = name
    if (not program or is_unresolved(words[0]) or program == "server") and words:
        start = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
        yield from _guessed(words[start:], place, reading)


def _is_run(word: str, program: str) -> bool:
    """It is a script, and not just the argument of another program."""
    return word.endswith(".sh") and bool(not program or program in _SHELLS or _WRAPPERS.fullmatch(program))


def _is_next_program(program: str, name: str) -> bool:
    return bool(_WRAPPERS.fullmatch(program) and (name in _TAKE_A_SCRIPT or _MENTIONS.fullmatch(name)))


def _run_verb(words: Sequence[str], at: int) -> int | None:
    return next(
        (at + step for step, word in enumerate(words[at : at + 6]) if word in ("run", "create")), None
    )


def _script_after(words: Sequence[str]) -> int | None:
    marks = (at + 1 for at, word in enumerate(words[:6]) if re.fullmatch(r"-[a-z]{0,5}c[a-z]{0,5}", word))
    start = next(marks, len(words))
    start += words[start : start + 1] in (["--"], ("--",))
    return start if start < len(words) else None


def container_servers(launch: docker.Launch, reading: Reading) -> list[Server]:
    """A container's own command, or else the arguments of the engine that its image starts."""
    place = launch.place
    words = [*(launch.entrypoint or ()), *launch.arguments]
    if words and " " in words[0].strip() and not words[0].startswith("-"):
        words = [*split_words(words[0]), *words[1:]]
    if words and not words[0].startswith("-") and (found := list(servers_of(words, place, reading))):
        return found
    image = place.container.image if place.container else ""
    if engines.image_parts(image)[0] == engines.OLLAMA_PROGRAM and not launch.entrypoint:
        return list(servers_of([engines.OLLAMA_PROGRAM, *(words or ["serve"])], place, reading))
    line = engines.engine_of_image(image)
    if line is None:
        return list(_guessed(words, place, reading)) if not launch.entrypoint else []
    if words and words[0] in (line.subcommand, "--server"):
        words = words[1:]
    elif launch.entrypoint or (words and _is_other_command(words, line.has_positional_model)):
        return []
    server = Server(line.backend.name, tuple(words), place)
    return [] if engines.only_asks(server) else [server]


def _is_other_command(words: Sequence[str], has_positional_model: bool) -> bool:
    name = engines.base_name(words[0])
    is_program = name in (*_SHELLS, "tail", "ray") or is_python(name) or WITHOUT_EFFECT.fullmatch(name)
    return not words[0].startswith(("-", "\0")) and bool(is_program or not has_positional_model)


def _guessed(words: Sequence[str], place: Place, reading: Reading) -> Iterator[Server]:
    """Flags whose program is not known."""
    flags = [word.partition("=")[0] for word in words if re.match(r"--?[A-Za-z]", word)]
    fitting = [line.backend for line in engines.engines_with_flags(flags)]
    if reading.backend and flags:
        server = Server(reading.backend, tuple(words), place)
    elif len(fitting) == 1:
        note = warning(f"The program is not named, and its flags are those of {fitting[0].title}.")
        server = Server(fitting[0].name, tuple(words), place.noting(note))
    else:
        return
    if engines.names_model(server):
        yield server
