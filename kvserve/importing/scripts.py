"""Follow a script far enough to see which servers it would start, and with what."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvserve.core.pythons import is_python
from kvserve.importing import docker, engines
from kvserve.importing.lexer import POSIX, Command, Dialect, Lexer, ShellError, split_words
from kvserve.importing.records import Note, Place, Reading, Server, info, warning
from kvserve.importing.variables import ASSIGNMENT, Variables, is_unresolved, shown

_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_KEYWORDS = ("if", "then", "else", "elif", "do", "while", "until", "{", "!")
_BLOCKS = {"if": 1, "case": 1, "for": 1, "while": 1, "until": 1, "fi": -1, "esac": -1, "done": -1}
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset", "set")
_WITHOUT_EFFECT = re.compile(
    r"echo\.?|printf|cat|set|umask|sleep|wait|true|false|:|exit|pause|title|cls|clear|test|\[\[?|fi|esac|done"
    r"|case|for|}|function|trap|shift|setlocal|endlocal|chcp|nvidia-smi|write-host|date|ls|pwd|tee"
)
_MENTIONS = re.compile(r"pkill|pgrep|killall|grep|which|type|man|alias|cmake|make|git|sed|awk|cp|mv|ln|chmod")
_WRAPPERS = re.compile(
    r"sudo|uvicorn|env|nohup|exec|time|setsid|nice|stdbuf|uvx?|poetry|pixi|conda|command|call|start"
)
_TAKE_A_SCRIPT = ("eval", "ssh", "tmux", "screen", "su", "sbatch", "cmd")
_MOST_LEADING_WORDS = 100
_MOST_STEPS = 5


class Script:
    def __init__(self, place: Place, reading: Reading) -> None:
        self._start, self._reading = place.deeper(), reading
        self._variables = Variables(reading, dict(place.env))
        self._exported = dict.fromkeys(place.env)
        self._folder, self._files = place.folder, dict(place.files)
        self._exports_all = False
        self._open_blocks = 0
        self._steps: list[str] = []
        self._last_step: list[str] = []
        self._doubtful: dict[str, None] = {}

    def servers(self, text: str, dialect: Dialect = POSIX, *, root_prompts: bool = False) -> list[Server]:
        found: list[Server] = []
        try:
            for command in Lexer(text, self._variables, dialect, root_prompts=root_prompts).commands():
                self._reading.spend(sum(map(len, command.words)))
                found += self._follow(command)
        except ShellError as error:
            if not found:
                raise ShellError(f"{self._reading.source}: {error}") from None
            note = warning(f"The rest of the text was not read ({error}).")
            return [replace(server, place=server.place.noting(note)) for server in found]
        return found

    def take_arguments(self, arguments: Sequence[str]) -> None:
        self._variables.arrays["@"] = list(arguments)
        self._variables.values |= {str(number): word for number, word in enumerate(arguments, start=1)}

    def _follow(self, command: Command) -> list[Server]:
        words = command.words
        start = 0
        while start < len(words):
            self._open_blocks = max(0, self._open_blocks + _BLOCKS.get(words[start], 0))
            if words[start] not in _KEYWORDS:
                break
            start += 1
        words = words[start:]
        if all(map(ASSIGNMENT.fullmatch, words)):
            self._declare(words, exports=self._exports_all)
        elif not self._builtin(words[0].lower().lstrip("@"), words[1:], command):
            found = list(servers_of(words, self._place(command), self._reading))
            if not found:
                self._steps.append(_summary(words))
                self._last_step = words
            return found
        return []

    def _builtin(self, name: str, arguments: list[str], command: Command) -> bool:
        if name in _DECLARATIONS:
            letters = "".join(word[1:] for word in arguments if re.fullmatch(r"-\w+", word))
            self._exports_all |= name == "set" and "a" in letters
            if name == "set" and arguments and ASSIGNMENT.fullmatch(arguments[0]):
                self._declare([" ".join(arguments)], exports=True)  # cmd's set takes the rest of the line
            elif name != "set":
                self._declare(arguments, exports=name == "export" or "x" in letters)
        elif name == "unset":
            for variable in arguments:
                self._variables.values.pop(variable, None)
        elif name in ("cd", "pushd"):
            self._folder = posixpath.join(self._folder, arguments[-1] if arguments else "~")
            self._reading.spend(len(self._folder))
        elif name in ("source", ".") and arguments:
            return self._source(arguments[0])
        elif command.output and (text := _written(name, arguments, command)) is not None:
            self._files[command.output] = text
            if self._last_step == ["rm", "-f", command.output]:
                self._steps, self._last_step = self._steps[:-1], []
        else:
            return bool(_WITHOUT_EFFECT.fullmatch(name))
        return True

    def _declare(self, words: Sequence[str], *, exports: bool) -> None:
        values = self._variables.values
        for word in words:
            name = word
            if assignment := ASSIGNMENT.fullmatch(word):
                name, appends, value = assignment.groups()
                if self._open_blocks:
                    self._doubtful[name] = None
                if appends or not (self._open_blocks and name in values):
                    values[name] = (self._variables.value(name) or "") + value if appends else value
            if exports and ASSIGNMENT.fullmatch(f"{name}="):
                self._exported[name] = None

    def _source(self, path: str) -> bool:
        """Only a file of variables is read: an activation script says nothing of the server."""
        is_variables = re.search(r"(^|[./])env(\.\w+)?$", path)
        text = is_variables and (
            self._files.get(path) or self._reading.neighbour(posixpath.join(self._folder, path))
        )
        if text:
            outer, self._start = self._start, self._start.deeper()
            self.servers(text)
            self._start = outer
        return bool(text)

    def _place(self, command: Command) -> Place:
        self._reading.spend(len(self._exported) + len(self._files) + len(self._doubtful))
        notes: list[Note] = list(command.notes)
        if self._steps:
            more = len(self._steps) - _MOST_STEPS
            steps = "; ".join(self._steps[:_MOST_STEPS]) + (f"; and {more} more" if more > 0 else "")
            notes.append(warning(f"These steps before the server are not imported: {steps}."))
        if self._doubtful:
            names = ", ".join(self._doubtful)
            notes.append(warning(f"Conditions are not evaluated, so check what comes from {names}."))
        place = replace(
            self._start,
            label=self._start.label or f"line {command.line}",
            env={name: self._variables.value_or_gap(name) for name in self._exported},
            folder=self._folder,
            files=dict(self._files),
        )
        return place.noting(*notes)


def _written(name: str, arguments: list[str], command: Command) -> str | None:
    if name == "cat":
        return command.here_text
    if name != "printf" or not arguments:
        return None
    values = iter(arguments[1:])
    meanings = {"%%": "%", "\\n": "\n", "\\\\": "\\"}
    return re.sub(r"%[%s]|\\[n\\]", lambda mark: meanings.get(mark[0]) or next(values, ""), arguments[0])


def _summary(words: Sequence[str]) -> str:
    """The program and its script or subcommand. The other arguments may hold a secret."""
    words = [word for word in words if not ASSIGNMENT.fullmatch(word)]
    is_plain = len(words) > 1 and re.fullmatch(r"[a-z]{2,12}|[\w./~-]+(\.py|\.sh|activate|\.env)", words[1])
    return shown(" ".join(words[: 2 if is_plain else 1]))[:100]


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
            yield from _inner_script(script, words[at + 1 :], place, reading)
            return
        elif program in _TAKE_A_SCRIPT and " " in word:
            yield from Script(place, reading).servers(word.removeprefix("--wrap="))
        elif not program and (_WITHOUT_EFFECT.fullmatch(name) or _MENTIONS.fullmatch(name)):
            return
        if not assignment and not word.startswith("-") and (not program or _is_next_program(program, name)):
            program = name
    if (not program or is_unresolved(words[0]) or program == "server") and words:
        start = next((at for at, word in enumerate(words) if word.startswith("-")), len(words))
        yield from _guessed(words[start:], place, reading)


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


def _inner_script(at: int, words: Sequence[str], place: Place, reading: Reading) -> list[Server]:
    """`sh -c SCRIPT NAME ARGUMENT...`"""
    script = Script(place, reading)
    script.take_arguments(words[at + 2 :])
    return script.servers(words[at])


def container_servers(launch: docker.Launch, reading: Reading) -> list[Server]:
    """A container's own command, or else the arguments of the engine that its image starts."""
    place = launch.place
    words = [*(launch.entrypoint or ()), *launch.arguments]
    if words and " " in words[0].strip() and not words[0].startswith("-"):
        words = [*split_words(words[0]), *words[1:]]
    if words and not words[0].startswith("-") and (found := list(servers_of(words, place, reading))):
        return found
    line = engines.engine_of_image(place.container.image if place.container else "")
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
    is_program = name in (*_SHELLS, "tail", "ray") or is_python(name) or _WITHOUT_EFFECT.fullmatch(name)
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
