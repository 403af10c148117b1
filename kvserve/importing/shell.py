"""What each command of a script does to its variables and its folder, and which servers it starts."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile

from kvserve.importing.branches import Run
from kvserve.importing.conditions import LIKELY, NO, UNLIKELY, VARIABLES_FILE, YES, Test, Truth
from kvserve.importing.docker import file_text
from kvserve.importing.expansion import Scope
from kvserve.importing.flow import Flow, Jump
from kvserve.importing.lexer import POWERSHELL, Command, Dialect, Part, Word
from kvserve.importing.records import MAX_NESTING, Note, Place, Reading, Server, info, warning
from kvserve.importing.syntax import Group, Node, parse
from kvserve.importing.variables import ASSIGNMENT, NAME, missing_in, shown, unresolved

WITHOUT_EFFECT = re.compile(
    r"echo\.?|printf|cat|set|umask|sleep|wait|true|false|:|exit|pause|title|cls|clear|test|\[\[?|for"
    r"|trap|shopt|setlocal|endlocal|chcp|nvidia-smi|write-host|date|ls|pwd|tee"
    r"|p?grep|ps|lsof|wc|head|tail|tr|cut|hash|nproc|uname"
)
_DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
_ASSIGNED = re.compile(rf"({NAME}(?:\[[^]]*\])?)(\+?)=(.*)", re.DOTALL)
_MOST_STEPS = 5


@dataclass(frozen=True)
class Invocation:
    place: Place
    argv: Sequence[str]
    dialect: Dialect
    assigned: set[str]
    """The variables that it sets anywhere."""
    servers_of: Callable[[Sequence[str], Place, Reading], Iterator[Server]]


class Shell(Flow):
    def __init__(self, invocation: Invocation, run: Run, reading: Reading) -> None:
        place, (own_path, *arguments) = invocation.place, invocation.argv
        is_given = place.container and not place.container.inherits
        unknown = {gap for value in place.env.values() for gap in missing_in(value) if is_given}
        values = {**place.env, "0": own_path, "BASH_SOURCE": own_path}
        unknown.update(place.supplied)
        arrays = {"@": arguments}
        scope = Scope(reading, self._output_of, self._file, values, arrays, unknown, invocation.assigned)
        is_file = own_path.endswith(".sh")
        name = posixpath.basename(own_path) if is_file else "the script"
        super().__init__(scope, run, f" of {name}" if place.label else "")
        self._line = 1
        self._invocation, self._reading, self._start = invocation, reading, place
        self._exported = dict.fromkeys(place.env)
        self._files = dict(place.files)
        self._folders = [place.folder]
        self._change_folder(".")
        self._exports_all = False
        self._shadowed: list[dict[str, tuple[str | None, list[str] | None]]] = []
        self._printed: list[str | None] | None = None
        """The output so far inside $(...), with None for what only a run can tell."""
        self._steps: list[str] = []
        self._last_step: list[str] = []
        self._doubtful: dict[str, None] | None = None
        """The variables that a Windows script sets after a condition."""

    def play(self, nodes: Sequence[Node]) -> Run:
        with suppress(Jump):
            for node in nodes:
                # Pasted text may go on after a plain `exit` or `exec`, and what follows is then a choice.
                is_plain = isinstance(node, Command) and node.words and node.words[0].text in ("exit", "exec")
                self.until([node], "exit" if is_plain else "")
            if not self.run.servers and not self.run.forks:  # a paste that only defines its functions
                self.follow(list(self.functions.values()))
        return self.run

    def reach(self, line: int) -> Sequence[str]:
        self._line, container = line, self._start.container
        return container.filled_in.get(line, ()) if container and self.source == " of the script" else ()

    def apart(self, group: Group) -> Truth:
        scope = self.scope
        self._reading.spend(len(scope.values) + len(scope.arrays) + len(self._folders))
        kept = dict(scope.values), dict(scope.arrays), dict(self._exported), list(self._folders)
        statuses = [
            self.until(part, "exit")
            for part in ([[each] for each in group.body] if group.mark == "|" else [group.body])
        ]
        scope.values, scope.arrays, self._exported, self._folders = kept
        return statuses[-1]

    def command(self, command: Command) -> Truth:
        scope, written = self.scope, command.words
        if command.mark in ("if", "while") and self._invocation.dialect.is_windows:
            self._doubtful = self._doubtful or {}
        first = written[0].text if written else ":"
        scope.consulted += self.reach(command.line)
        if first in ("[", "[[", "test"):
            return Test(written, scope).result()
        if first in _DECLARATIONS or all(_ASSIGNED.fullmatch(word.text) for word in written):
            return self._declare(first, written[first in _DECLARATIONS :])
        words: list[str] = []
        for word in written:
            since = len(scope.consulted)
            words += (fields := scope.fields(word, splits=self._invocation.dialect is not POWERSHELL))
            if first in self.functions:
                scope.origins |= {f"@{text}": list(dict.fromkeys(scope.consulted[since:])) for text in fields}
        prefix = list(takewhile(ASSIGNMENT.fullmatch, words))
        name, *arguments = words[len(prefix) + (words[:1] == ["builtin"]) :] or [":"]
        if name in self.functions:
            return self._call(self.functions[name], arguments, prefix)
        name = name.lower().lstrip("@")
        if (status := self._builtin(name, arguments)) is not None:
            return status
        printed = self._print(name, arguments, command)
        if command.output and printed is not None:
            self._write(scope.text(command.output), printed)
        elif self._printed is not None and not command.output:
            self._printed.append(printed)
        if printed is not None:
            return LIKELY if name in ("command", "which", "type") else YES
        if WITHOUT_EFFECT.fullmatch(name) or words == ["exec"]:
            return LIKELY
        return self._start_program(words, command)

    def _start_program(self, words: list[str], command: Command) -> Truth:
        found = list(self._invocation.servers_of(words, self._place(command), self._reading))
        self.run.servers += found
        if not found and self._printed is None:
            self._steps.append(_summary(words))
            self._last_step = words
        if words[0] == "exec":
            raise Jump("exit")
        return Truth(True, bool(found))

    def _builtin(self, name: str, arguments: list[str]) -> Truth | None:
        scope, number = self.scope, next(iter(arguments), "")
        match name:
            case "exit" if self._invocation.dialect.is_windows:
                pass
            case "exit" | "return" | "break" | "continue":
                raise Jump(name, Truth(number == "0", number.isdecimal()) if number else LIKELY)
            case "true" | "false" | ":":
                return Truth(name != "false")
            case "((":
                return UNLIKELY if "\0" in number else Truth(number != "0")
            case "getopts" if not scope.arrays["@"]:
                return NO
            case "shift":
                scope.arrays["@"] = scope.arrays["@"][scope.number(number or "1") or 0 :]
            case "set":
                self._set(arguments)
            case "unset":
                for variable in arguments:
                    scope.values.pop(variable, None)
                    scope.arrays.pop(variable.strip("@"), None)
            case "read" | "mapfile" | "readarray" | "getopts" | "let":
                self._forget(arguments)
                return LIKELY
            case "printf" if number == "-v":
                self._forget(arguments[1:2])
            case "cd" | "pushd":
                self._change_folder(arguments[-1] if arguments else "~")
            case "popd":
                self._change_folder("-")
            case "source" | "." if arguments:
                return self._source(arguments[0])
            case "eval" if not (code := " ".join(arguments)).startswith("\0"):
                return self._inline(code, self.source, self._line)
            case _:
                return None
        return YES

    def _forget(self, arguments: list[str]) -> None:
        for argument in arguments:
            if variable := re.fullmatch(rf"({NAME})([-+=].*)?", argument):
                self.scope.forget(variable[1])

    def _set(self, arguments: list[str]) -> None:
        options = arguments[: arguments.index("--")] if "--" in arguments else arguments
        if options and (assigned := ASSIGNMENT.fullmatch(" ".join(arguments))):
            self._assign(assigned[1], assigned[3], [])  # cmd's set takes the rest of the line
            self._exported[assigned[1]] = None
        elif options is not arguments or (arguments and not arguments[0].startswith(("-", "+", "/"))):
            self.scope.arrays["@"] = arguments[len(options) + 1 :] if options is not arguments else arguments
        elif switch := re.search(r"([-+])(\w*a|o allexport)", " ".join(options)):
            self._exports_all = switch[1] == "-"

    def _declare(self, keyword: str, words: Sequence[Word]) -> Truth:
        scope = self.scope
        letters = "".join(word.text for word in words if word.text.startswith("-"))
        status = YES
        for word in (word for word in words if not word.text.startswith("-")):
            since, text = len(scope.consulted), scope.text(word)
            assigned = _ASSIGNED.fullmatch(text)
            name = assigned[1] if assigned else text
            if keyword in ("local", "declare") and self._shadowed and "g" not in letters:
                self._shadowed[-1].setdefault(
                    name, (scope.values.pop(name, None), scope.arrays.pop(name, None))
                )
            if assigned and word.items is not None:
                items = [text for item in word.items for text in scope.fields(item)]
                self._assign_items(name, items, appends=bool(assigned[2]))
                scope.origins[name] = list(dict.fromkeys(scope.consulted[since:])) or [name]
            elif assigned:
                before = scope.value(name) if assigned[2] and name in scope.values else ""
                self._assign(name, before + assigned[3], [*self.reach(self._line), *scope.consulted[since:]])
            elif text.startswith("\0"):
                self._export_file(word)
            if (keyword == "export" or "x" in letters or self._exports_all) and re.fullmatch(NAME, name):
                self._exported[name] = None
            status = LIKELY if "\0$(" in text else status
        return status

    def _assign(self, name: str, value: str, origins: list[str]) -> None:
        if self._doubtful is not None:
            self._doubtful[name] = None
        if self._doubtful is None or name not in self.scope.values:
            self.scope.assign(name, value, origins)

    def _assign_items(self, name: str, items: list[str], *, appends: bool) -> None:
        scope = self.scope
        if pairs := [pair for item in items if (pair := re.fullmatch(r"(\[[^]]*\])=(.*)", item, re.DOTALL))]:
            scope.values |= {name + pair[1]: pair[2] for pair in pairs}
        else:
            scope.arrays[name] = [*(scope.arrays.get(name, []) if appends else []), *items]

    def _export_file(self, word: Word) -> None:
        """As in `export $(grep -v '^#' .env | xargs)`."""
        named = (self.scope.here_text(each) for each in re.findall(r"""[^\s"'()<|]+""", word.text))
        before, self._exports_all = self._exports_all, True
        if self._source(next(filter(VARIABLES_FILE.search, named), "\0")) is None:
            self._steps.append(f"export {shown(self.scope.text(word))}")
        self._exports_all = before

    def _call(self, body: Node, arguments: list[str], prefix: list[str]) -> Truth:
        """`prefix` holds the NAME=value words before the function's name."""
        scope = self.scope
        outer, scope.arrays["@"] = scope.arrays["@"], arguments
        self._shadowed.append({})
        self._declare("local", [Word([Part(text, is_quoted=True)]) for text in ("-x", *prefix)])
        try:
            return self.until([body], "return") if len(self._shadowed) <= MAX_NESTING else LIKELY
        finally:
            scope.arrays["@"] = outer
            for name, (value, items) in self._shadowed.pop().items():
                scope.values.pop(name, None)
                scope.arrays.pop(name, None)
                scope.values |= {} if value is None else {name: value}
                scope.arrays |= {} if items is None else {name: items}
                if value is None:
                    self._exported.pop(name, None)

    def _file(self, path: str) -> str | None:
        return file_text(
            path, replace(self._start, folder=self._folders[-1], files=self._files), self._reading
        )

    def _source(self, path: str) -> Truth | None:
        """An activation script says nothing of the server, and a shell's own files are not the text's."""
        if re.search(r"activate$|rc$|profile|/bin/env$", path):
            return None
        text = self._file(path)
        if text is None:
            return None
        outer, self.scope.values["BASH_SOURCE"] = self.scope.value("BASH_SOURCE"), path
        status = self._inline(text, f" of {posixpath.basename(path)}")
        self.scope.values["BASH_SOURCE"] = outer
        return status

    def _inline(self, text: str, source: str, line: int = 1) -> Truth | None:
        nodes, error = parse(text, self._reading, line=line)
        outer = self._start, self.source
        self._start, self.source = self._start.deeper(), source
        try:
            status = self.until(nodes, "return")
        finally:
            self._start, self.source = outer
        return None if error else status

    def _output_of(self, code: str) -> str:
        """Only the program is kept for messages, since its arguments may hold a secret."""
        nodes, error = parse(code, self._reading, line=self._line)
        outer, printed = (self._printed, self._start), list[str | None]()
        self._printed, self._start = printed, self._start.deeper()
        try:
            self.apart(Group("(", nodes))
        finally:
            self._printed, self._start = outer
        if printed and not error and None not in printed:
            return "".join(filter(None, printed)).rstrip("\n")
        program, *arguments = code.split() or [""]
        return unresolved(f"$({program}{' ...' * bool(arguments)})")

    def _print(self, name: str, arguments: list[str], command: Command) -> str | None:
        """What the command prints, where the text tells."""
        path, *others = [word for word in arguments if not word.startswith("-")] or [""]
        match name:
            case "echo":
                return " ".join(arguments[bool(re.fullmatch("-[neE]+", "".join(arguments[:1]))) :]) + "\n"
            case "printf" if arguments and not re.search("%[^%sd]", arguments[0].replace("%%", "")):
                return _formatted(arguments[0], iter(arguments[1:]))
            case "cat" if here := command.here_text:
                return here.text if here.is_quoted else self.scope.here_text(here.text)
            case "pwd":
                return self.scope.value("PWD")
            case "which" | "type" | "command" if name != "command" or "-v" in arguments[:1]:
                return path
            case "dirname" if "\0" not in posixpath.basename(path):
                return posixpath.dirname(path.rstrip("/")) or ("/" if path.startswith("/") else ".")
            case "basename" if "\0" not in path:
                return posixpath.basename(path.rstrip("/")).removesuffix("".join(others))
            case "realpath" | "readlink" if path and (name == "realpath" or arguments[0].startswith("-")):
                path = _joined(self._folders[-1], path)
                is_here = path.startswith("/") and "\0" not in path and not self._start.container
                return os.path.realpath(path) if is_here else path
        return None

    def _write(self, path: str, text: str) -> None:
        self._files[path] = text
        if self._last_step == ["rm", "-f", path]:
            self._steps, self._last_step = self._steps[:-1], []

    def _change_folder(self, path: str) -> None:
        folders = self._folders
        folders.append(folders[-2:][0] if path == "-" else _joined(folders[-1], path))
        self._reading.spend(len(folders[-1]))
        self.scope.values["PWD"] = _joined(unresolved("$PWD"), folders[-1] or ".")

    def _place(self, command: Command) -> Place:
        scope = self.scope
        self._reading.spend(
            len(self._exported) + len(self._files) + len(self._steps) // 8 + len(self._doubtful or ())
        )
        notes: list[Note] = list(command.notes)
        if self._steps:
            distinct = list(dict.fromkeys(self._steps))
            more = len(distinct) - _MOST_STEPS
            steps = "; ".join(distinct[:_MOST_STEPS]) + (f"; and {more} more" if more > 0 else "")
            notes.append(warning(f"These steps before the server are not imported: {steps}."))
        if self._doubtful:
            names = ", ".join(self._doubtful)
            notes.append(warning(f"Conditions are not evaluated, so check what comes from {names}."))
        if not scope.arrays["@"] and any(word.text in ("$@", "${@}", "$*") for word in command.words):
            notes.append(info("The script passes on its own arguments, and was read as run with none."))
        place = replace(
            self._start,
            label=self._start.label or f"line {command.line}",
            env={name: scope.value(name) for name in self._exported},
            folder=self._folders[-1],
            files=dict(self._files),
        )
        return place.noting(*notes)


def _joined(folder: str, path: str) -> str:
    joined = folder if path == "." else path if path.startswith(("~", "\0")) else posixpath.join(folder, path)
    return posixpath.normpath(joined) if joined.startswith("/") and "\0" not in joined else joined


def _formatted(template: str, values: Iterator[str]) -> str:
    meanings = {"%%": "%", "\\n": "\n", "\\\\": "\\"}
    return re.sub(r"%[%sd]|\\[n\\]", lambda mark: meanings.get(mark[0]) or next(values, ""), template)


def _summary(words: Sequence[str]) -> str:
    """The program and its script or subcommand. The other arguments may hold a secret."""
    words = [word for word in words if not ASSIGNMENT.fullmatch(word)]
    is_plain = len(words) > 1 and re.fullmatch(r"[a-z]{2,12}|[\w./~-]+(\.py|\.sh|activate|\.env)", words[1])
    return shown(" ".join(words[: 2 if is_plain else 1]))[:100]
