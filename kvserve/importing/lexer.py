"""Shell text as simple commands: POSIX, cmd and PowerShell, with the damage that pasting does.

shlex has no variables, continuations or here-documents, and shell parsers refuse damaged text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvserve.core.errors import UsageError
from kvserve.importing.records import STEP, Note, warning
from kvserve.importing.variables import ASSIGNMENT, NAME, Variables

_BLANKS = " \t\v\f\xa0\u2002\u2003\u2007\u2009\u202f\u3000"
_INVISIBLE = "\u200b\ufeff"
_DASHES = "\u2013\u2014"
_DOUBLE = {'"': '"', "\u201c": '\u201d\u201c"', "\u201d": '\u201d"'}
_SINGLE = {"'": "'", "\u2018": "\u2019\u2018'", "\u2019": "\u2019'"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}

_BLANK = f"[{_BLANKS}{_INVISIBLE}]"
_SPACE = re.compile(f"{_BLANK}*+")
_PLAIN = re.compile(r"[\w./:,+@-]+|.", re.DOTALL)
_QUOTED_PLAIN = re.compile(r"[\w ./:,+@-]+|.", re.DOTALL)
_PROMPT = re.compile(
    rf"{_BLANK}*+(?:\([\w .-]{{1,40}}\) ?){{0,3}}"
    rf"(?:(?:\[?[\w.-]{{1,40}}@[^\n$#%]{{1,200}}?|[~/][\w./-]{{0,200}} ?|bash-[\d.]{{1,8}})[$#%]{_BLANK}"
    rf"|(?:PS )?[A-Za-z]:\\[^\n>]{{0,200}}>|PS [^\n>]{{0,200}}>|[$%>\u276f\u279c]{_BLANK}|!(?=\w))"
)
_ROOT_PROMPT = re.compile(rf"{_BLANK}*+#{_BLANK}")
_REDIRECT = re.compile(r"(?:\d|&|\*)?(?:<<<|<<-?|>>|>\||[<>]&?)")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]{0,60}(?<! )>")
# As in an unquoted pattern, blk.(1|2).ffn, which a shell would refuse.
_GROUP = re.compile(r"\([^\s()]{1,200}\)")
_GAP = re.compile(rf"(?:{_BLANK}*+(?:#[^\n]*+)?\n)*+{_BLANK}*+")
_FLAG = re.compile(rf"(?:--?|[{_DASHES}])[A-Za-z]")
# As in "here's my command", above the command.
_APOSTROPHE = re.compile(r"(?<=[A-Za-z])['\u2019](?:s|t|m|d|re|ve|ll)(?=[\s,.:])")
_ARRAY = re.compile(rf"({NAME})(\+?)=\(")
_WHOLE_ARRAY = re.compile(rf'("?)\$(?:\{{({NAME})\[@\]\}}|@|\{{@\}})\1')
_PERCENT = re.compile(rf"%({NAME}|~\w+(?=\W)|[\d*](?!\w))%?")
_PS_ASSIGNMENT = re.compile(rf"{_BLANK}*+\$((?i:env):)?({NAME}) *= *")


class ShellError(UsageError):
    """The text cannot be split into words."""


@dataclass(frozen=True)
class Dialect:
    escape: str
    is_windows: bool = True


POSIX, CMD, POWERSHELL = Dialect("\\", is_windows=False), Dialect("^"), Dialect("`")


@dataclass
class Command:
    line: int
    words: list[str] = field(default_factory=list)
    output: str | None = None
    """The file that it writes to."""
    here_text: str | None = None
    notes: list[Note] = field(default_factory=list)


def dialect_of(text: str) -> Dialect:
    bare = re.sub(r"""(?m)'[^']*+'|"(?:[^"\\\n]|\\.)*+"?|^[ \t]*+#.*""", "''", text)
    if re.search(rf"(?im)\s`{_BLANK}*+$|\$env:|^PS [A-Z]:", bare):
        return POWERSHELL
    marks = rf"\^{_BLANK}*+$|^@echo|^set +(?:\w+=|'')|%[A-Z_]\w+%|\.exe\b|(?<!\S)(?:[A-Z]:|\.\.?)\\\w"
    return CMD if re.search(marks, bare, re.IGNORECASE | re.MULTILINE) else POSIX


class Lexer:
    """Variables are read as each command is reached, so the caller's assignments take effect."""

    def __init__(self, text: str, variables: Variables, dialect: Dialect, *, root_prompts: bool = False):
        self._text, self._variables, self._dialect = text, variables, dialect
        self._root_prompts = root_prompts
        self._at = self._counted = 0
        self._line = 1
        self._had_prompt = False
        self._here: list[tuple[Command, str, bool]] = []
        mark = re.escape(dialect.escape)
        # Blanks or a comment after the mark end a command in a shell, but nobody means that.
        self._continuation = re.compile(
            rf"[\\{mark}](?:{_BLANK}++#[^\n]*+|{_BLANK}*+)(?:\n|\Z)(?:{_BLANK}*+#[^\n]*[\\{mark}]{_BLANK}*+\n)*+"
        )

    def commands(self) -> Iterator[Command]:
        while self._at < len(self._text):
            self._variables.reading.spend(STEP)
            if self._at == 0 or self._text[self._at - 1] == "\n":
                prompt = self._take(_PROMPT) or (self._root_prompts and self._take(_ROOT_PROMPT))
                self._had_prompt = bool(prompt)
            command = self._command()
            if command.words:
                yield command

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._at)
        self._at = match.end() if match else self._at
        return match

    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _line_now(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _skip_line(self) -> None:
        end = self._text.find("\n", self._at)
        self._at = len(self._text) if end < 0 else end

    def _skip_blanks(self) -> None:
        while self._take(_SPACE):
            if self._take(self._continuation):
                if self._had_prompt and self._text.startswith("> ", self._at):
                    self._at += 2
            elif self._next() == self._dialect.escape and self._text[self._at + 1 : self._at + 2] == " ":
                self._at += 1  # a continued command that was flattened into one line
            else:
                return

    def _command(self) -> Command:
        command = Command(self._line_now())
        if self._dialect is POWERSHELL and (assigned := self._take(_PS_ASSIGNMENT)):
            command.words += ["export" if assigned[1] else "local", f"{assigned[2]}={''.join(self._word())}"]
        while True:
            self._skip_blanks()
            character = self._next()
            if character == "#" or (self._dialect is CMD and not command.words and self._is_remark()):
                self._skip_line()
            elif character in ("\n", ""):
                self._at += 1
                self._read_here_documents()
                if not (command.words and self._joins_next_line(command)):
                    return command
            elif not _PLACEHOLDER.match(self._text, self._at) and (redirect := self._take(_REDIRECT)):
                self._redirect(command, redirect[0])
            elif character in ";&|()" and not (command.words and _GROUP.match(self._text, self._at)):
                self._at += 1
                return command
            elif array := self._take(_ARRAY):
                self._read_array(array[1], appends=bool(array[2]))
            else:
                command.words += self._word()

    def _is_remark(self) -> bool:
        return bool(re.match(r"(?i)@?rem\s|::", self._text[self._at : self._at + 5]))

    def _joins_next_line(self, command: Command) -> bool:
        gap = _GAP.match(self._text, min(self._at, len(self._text)))
        if not (gap and _FLAG.match(self._text, gap.end())):
            return False
        self._at = gap.end()
        if not command.notes:
            command.notes.append(
                warning(
                    f"A shell would end the command before line {self._line_now()}, for want of a "
                    "continuation mark. The flags from there on were read as part of it."
                )
            )
        return True

    def _redirect(self, command: Command, operator: str) -> None:
        self._skip_blanks()
        is_quoted = self._next() in ("'", '"', "\\")
        target = "".join(self._word())
        if operator in ("<<", "<<-"):
            self._here.append((command, target, is_quoted))
            command.here_text = ""
        elif operator in (">", "1>"):
            command.output = target

    def _read_here_documents(self) -> None:
        for command, end, is_quoted in self._here:
            lines = []
            while self._at < len(self._text):
                start = self._at
                self._skip_line()
                self._at += 1
                if (line := self._text[start : self._at - 1]).strip() == end:
                    break
                lines.append(f"{line}\n")
            command.here_text = "".join(lines) if is_quoted else self._variables.expand("".join(lines))
        self._here.clear()

    def _read_array(self, name: str, *, appends: bool) -> None:
        items = self._variables.arrays.get(name, []) if appends else []
        while self._take(_GAP) and self._next() not in (")", ""):
            start = self._at
            self._skip_blanks()
            if self._at == start and self._next() == "#":
                self._skip_line()
            elif self._at == start:
                items += self._word()
                self._at = max(self._at, start + 1)
        self._at += 1
        self._variables.arrays[name] = items

    def _word(self) -> list[str]:
        """One written word. An unquoted variable may make it none, or several."""
        self._variables.reading.spend(STEP)
        whole = _WHOLE_ARRAY.match(self._text, self._at)
        if whole and (array := whole[2] or "@") in self._variables.arrays:
            self._at = whole.end()
            self._variables.reading.spend(len(self._variables.arrays[array]))
            return list(self._variables.arrays[array])
        words: list[list[str]] = [[]]
        splits = self._dialect is not POWERSHELL and not ASSIGNMENT.match(
            self._text, self._at, self._at + 200
        )
        if self._next() and self._next() in _DASHES and _FLAG.match(self._text, self._at):
            words[-1].append("--")
            self._at += 1
        while character := self._next():
            if placeholder := self._take(_PLACEHOLDER):
                words[-1].append(f"\0{placeholder[0]}\0")
            elif character == "(" and (group := self._take(_GROUP)):
                words[-1].append(group[0])
            elif character in _BLANKS or character in "\n;&|()<>":
                break
            elif (value := self._expansion()) is not None:
                first, *rest = _fields(value) if splits else [value]
                words[-1] += [first] if first else []
                words += [[field] if field else [] for field in rest]
            elif continuation := self._continuation.match(self._text, self._at):
                # Glued to a word, the mark joins two lines; but nobody splits a word before a flag.
                if (
                    self._had_prompt
                    or continuation.end() - self._at > 2
                    or _FLAG.match(self._text, continuation.end())
                ):
                    break
                self._at = continuation.end()
            elif character in _INVISIBLE:
                self._at += 1
            else:
                words[-1].append(self._literal(character))
        return ["".join(parts) for parts in words if parts]

    def _expansion(self) -> str | None:
        character = self._next()
        if character == "%" and self._dialect is CMD and (percent := self._take(_PERCENT)):
            return self._variables.value_or_gap(percent[1])
        if character == "$" and not self._text.startswith("$'", self._at):
            value, self._at = self._variables.reference(self._text, self._at)
            return value
        if character == "`" and self._dialect is POSIX and (end := self._text.find("`", self._at + 1)) > 0:
            inner, self._at = self._text[self._at + 1 : end], end + 1
            return self._variables.output_of(inner)
        return None

    def _literal(self, character: str) -> str:
        if character == self._dialect.escape:
            self._at += 2
            return self._text[self._at - 1]
        if character in _DOUBLE:
            return self._quoted(_DOUBLE[character], expands=True)
        if character == "$":
            self._at += 1
            return self._quoted("'", escapes=True)
        if character in _SINGLE and not _APOSTROPHE.match(self._text, self._at):
            return self._quoted(_SINGLE[character])
        plain = self._take(_PLAIN)
        return plain[0] if plain else ""

    def _quoted(self, closers: str, *, expands: bool = False, escapes: bool = False) -> str:
        line, parts = self._line_now(), []
        self._at += 1
        while (character := self._next()) not in closers:
            following = self._text[self._at + 1 : self._at + 2]
            if escapes and character == "\\":
                parts.append(_ESCAPES.get(following, following))
                self._at += 2
            elif expands and self._escapes_in_quotes(character, following):
                parts.append(following.strip("\n"))
                self._at += 2
            elif expands and (value := self._expansion()) is not None:
                parts.append(value)
            elif plain := self._take(_QUOTED_PLAIN):
                parts.append(plain[0])
        if not character:
            raise ShellError(f"line {line}: a quote is opened and never closed; paste the whole command")
        self._at += 1
        return "".join(parts)

    def _escapes_in_quotes(self, character: str, following: str) -> bool:
        if self._dialect.is_windows:
            return (character, following) == ("\\", '"') or (character == "`" == self._dialect.escape)
        return character == "\\" and following in ('"', "\\", "$", "`", "\n")


def _fields(value: str) -> list[str]:
    """Split at blanks, but not inside an unresolved reference."""
    fields = [""]
    for piece in re.findall(r"\0[^\0]*\0|\s+|[^\s\0]+", value):
        if piece.isspace():
            fields.append("")
        else:
            fields[-1] += piece
    return fields


def split_words(text: str) -> list[str]:
    """One command line, as Compose and llama-swap split theirs: quotes count, and nothing else does."""
    tokens = re.finditer(
        r"""\0[^\0]*\0|'([^']*)'|"((?:[^"\\]|\\.)*+)"|(\s+|\\[ \t]*\n)|\\([\s"'\\])|[^\s'"\\\0]+|.""",
        text,
        re.DOTALL,
    )
    words: list[list[str]] = [[]]
    for token in tokens:
        if token[3]:
            words.append([])
        elif token[0] in ("'", '"'):
            raise ShellError("a quote in a command is opened and never closed; close it")
        elif token[2] is not None:
            words[-1].append(re.sub(r'\\(["\\])', r"\1", token[2]))
        else:
            words[-1].append(token[1] if token[1] is not None else token[4] or token[0])
    return ["".join(parts) for parts in words if parts]
