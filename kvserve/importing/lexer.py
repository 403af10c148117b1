"""Shell text as simple commands: POSIX, cmd and PowerShell, with the damage that pasting does.

shlex has no variables, continuations or here-documents, and shell parsers refuse damaged text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvserve.core.errors import UsageError
from kvserve.importing.records import STEP, Note, Reading, warning
from kvserve.importing.variables import NAME, closing_bracket, reference_end

_BLANKS = " \t\v\f\xa0\u2002\u2003\u2007\u2009\u202f\u3000"
_INVISIBLE = "\u200b\ufeff"
_DASHES = "\u2013\u2014"
_DOUBLE = {'"': '"', "\u201c": '\u201d\u201c"', "\u201d": '\u201d"'}
_SINGLE = {"'": "'", "\u2018": "\u2019\u2018'", "\u2019": "\u2019'"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}

_BLANK = f"[{_BLANKS}{_INVISIBLE}]"
_SPACE = re.compile(f"{_BLANK}*+")
_PLAIN = re.compile(r"[\w./:,+@=-]+|\0[^\0]*\0|.", re.DOTALL)
_QUOTED_PLAIN = re.compile(r"[\w ./:,+@=-]+|\0[^\0]*\0|.", re.DOTALL)
_WORD_ENDS = f"{_BLANKS}\n;&|()<>"
_OPERATOR = re.compile(r"&&|\|[|&]?|;;?&?|[&()]")
_TEST_OPERATOR = re.compile(r"\]\]|&&|\|\||[()<>]")
_KEYWORD = re.compile(r"(?:if|then|elif|else|fi|while|until|do|done|esac|[{}!])(?![^\s;&|()<>])")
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
_ARRAY = re.compile(rf"({NAME}\+?=)\(")
_PERCENT = re.compile(rf"%({NAME}|~\w+(?=\W)|[\d*](?!\w))%?")
_PS_ASSIGNMENT = re.compile(rf"{_BLANK}*+\$((?i:env):)?({NAME}) *= *")


class ShellError(UsageError):
    """The text cannot be split into words."""


@dataclass(frozen=True)
class Dialect:
    escape: str
    is_windows: bool = True


POSIX, CMD, POWERSHELL = Dialect("\\", is_windows=False), Dialect("^"), Dialect("`")


class Part(NamedTuple):
    text: str
    is_quoted: bool = False
    is_reference: bool = False


@dataclass
class Word:
    """As it was written, before its variables are filled in."""

    parts: list[Part]
    items: "list[Word] | None" = None
    """What stands in the brackets of NAME=(...)."""

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts)


@dataclass
class Command:
    """Or, if it has a mark, a keyword or an operator between commands."""

    line: int
    words: list[Word] = field(default_factory=list)
    mark: str = ""
    output: Word | None = None
    """Where it writes to."""
    here_text: Part | None = None
    notes: list[Note] = field(default_factory=list)


def dialect_of(text: str) -> Dialect:
    if re.match(r"\s*#!.*\b(ba|da|z)?sh\b", text[:200]):
        return POSIX
    bare = re.sub(r"""(?m)'[^']*+'|"(?:[^"\\\n]|\\.)*+"?|^[ \t]*+#.*|\bdate \+\S+""", "''", text)
    if re.search(rf"(?im)\s`{_BLANK}*+$|\$env:|^PS [A-Z]:", bare):
        return POWERSHELL
    marks = rf"\^{_BLANK}*+$|^@echo|^set +(?:\w+=|'')|%[A-Z_]\w+%|\.exe\b|(?<!\S)(?:[A-Z]:|\.\.?)\\\w"
    return CMD if re.search(marks, bare, re.IGNORECASE | re.MULTILINE) else POSIX


class Lexer:
    def __init__(
        self,
        text: str,
        reading: Reading,
        dialect: Dialect = POSIX,
        *,
        root_prompts: bool = False,
        line: int = 1,
    ):
        self._text, self._reading, self._dialect = text, reading, dialect
        self._root_prompts = root_prompts
        self._at = self._counted = 0
        self._line = line
        self._had_prompt = False
        self._here: list[tuple[Command, str, bool]] = []
        mark = re.escape(dialect.escape)
        # Blanks or a comment after the mark end a command in a shell, but nobody means that.
        self._continuation = re.compile(
            rf"[\\{mark}](?:{_BLANK}++#[^\n]*+|{_BLANK}*+)(?:\n|\Z)(?:{_BLANK}*+#[^\n]*[\\{mark}]{_BLANK}*+\n)*+"
        )

    def commands(self) -> Iterator[Command]:
        while self._at < len(self._text):
            self._reading.spend(STEP)
            if self._at == 0 or self._text[self._at - 1] == "\n":
                prompt = self._take(_PROMPT) or (self._root_prompts and self._take(_ROOT_PROMPT))
                self._had_prompt = bool(prompt)
            self._skip_blanks()
            if keyword := self._take(_KEYWORD):
                yield Command(self._line_now(), mark=keyword[0])
                continue
            command, end = self._command()
            if command.words:
                yield command
            yield Command(self._line_now(), mark=end)

    def operand(self, *, is_quoted: bool) -> list[Part]:
        """The whole text as what follows the operator in ${NAME:-...}."""
        return self._quoted(None) if is_quoted else self._word(ends="").parts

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

    def _command(self) -> tuple[Command, str]:
        """With the operator that ends it."""
        command = Command(self._line_now())
        words = command.words
        if self._dialect is POWERSHELL and (assigned := self._take(_PS_ASSIGNMENT)):
            words.append(_plain("export" if assigned[1] else "local"))
            words.append(Word([Part(f"{assigned[2]}="), *self._word().parts]))
        while True:
            self._skip_blanks()
            character = self._next()
            if _is_header(words):
                return command, ";"
            if character == "#" or (self._dialect is CMD and not words and self._is_remark()):
                self._skip_line()
            elif character in ("\n", ""):
                self._at += 1
                self._read_here_documents()
                if not (words and self._joins_next_line(command)):
                    return command, ";"
            elif not words and self._text.startswith("[[ ", self._at):
                self._read_test(words)
            elif self._text.startswith("((", self._at) and (inner := self._bracketed(self._at)):
                words += [_plain("(("), Word([Part(f"${inner}", is_reference=True)])]
            elif not self._is_word_in_angles() and (redirect := self._take(_REDIRECT)):
                self._redirect(command, redirect[0])
            elif not (words and _GROUP.match(self._text, self._at)) and (end := self._take(_OPERATOR)):
                return command, end[0]
            elif array := self._take(_ARRAY):
                words.append(Word([Part(array[1])], self._array_items()))
            else:
                words.append(self._word())

    def _is_word_in_angles(self) -> bool:
        return bool(_PLACEHOLDER.match(self._text, self._at)) or self._text.startswith(("<(", ">("), self._at)

    def _bracketed(self, opening: int) -> str | None:
        end = closing_bracket(self._text, opening, self._reading)
        if end is None:
            return None
        self._at = end + 1
        return self._text[opening : self._at]

    def _read_test(self, words: list[Word]) -> None:
        """Between [[ and ]] the operators are words."""
        last = ""
        while last != "]]" and self._next() not in ("", "\n", ";"):
            if last == "=~":
                words.append(self._word(ends=f"{_BLANKS}\n"))
            else:
                words.append(
                    _plain(operator[0]) if (operator := self._take(_TEST_OPERATOR)) else self._step()
                )
            last = words[-1].text
            if last in ("&&", "||"):
                self._take(_GAP)
            self._skip_blanks()

    def _step(self) -> Word:
        """A word, or nothing for a character that cannot begin one."""
        start, word = self._at, self._word()
        self._at = max(self._at, start + 1)
        return word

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
        target = self._word()
        if operator in ("<<", "<<-"):
            self._here.append((command, target.text, is_quoted))
        elif operator.removeprefix("1") in (">", ">&"):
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
            command.here_text = Part("".join(lines), is_quoted)
        self._here.clear()

    def _array_items(self) -> list[Word]:
        items = []
        while self._take(_GAP) and self._next() not in (")", ""):
            start = self._at
            self._skip_blanks()
            if self._at == start and self._next() == "#":
                self._skip_line()
            elif self._at == start:
                items.append(self._step())
        self._at += 1
        return items

    def _word(self, ends: str = _WORD_ENDS) -> Word:
        self._reading.spend(STEP)
        parts: list[Part] = []
        if self._next() and self._next() in _DASHES and _FLAG.match(self._text, self._at):
            parts.append(Part("--"))
            self._at += 1
        while character := self._next():
            if placeholder := self._take(_PLACEHOLDER):
                parts.append(Part(f"\0{placeholder[0]}\0"))
            elif character == "(" and (group := self._take(_GROUP)):
                parts.append(Part(group[0]))
            elif self._is_word_in_angles():
                self._at += 2
                self._bracketed(self._at - 1)
                parts.append(Part(f"\0{character}(...)\0"))
            elif character in ends:
                break
            elif reference := self._reference():
                parts.append(Part(reference, is_reference=True))
            elif continuation := self._continuation.match(self._text, self._at):
                # Glued to a word, the mark joins two lines; but nobody splits a word before a flag.
                is_gap = continuation.end() - self._at > 2 or _FLAG.match(self._text, continuation.end())
                if ends and (self._had_prompt or is_gap):
                    break
                self._at = continuation.end()
            elif character in _INVISIBLE:
                self._at += 1
            else:
                parts += self._literal(character)
        return Word(parts)

    def _reference(self) -> str | None:
        """A variable or a command's output, as a POSIX shell spells it."""
        character, start = self._next(), self._at
        if character == "%" and self._dialect is CMD and (percent := self._take(_PERCENT)):
            return f"${percent[1]}"
        if character == "$" and (end := reference_end(self._text, start, self._reading)):
            self._at = end
            return self._text[start:end]
        if character == "`" and self._dialect is POSIX and (tick := self._text.find("`", start + 1)) > 0:
            self._at = tick + 1
            return f"$( {self._text[start + 1 : tick]})"
        return None

    def _literal(self, character: str) -> list[Part]:
        if character == self._dialect.escape:
            self._at += 2
            return [Part(self._text[self._at - 1], is_quoted=True)]
        if character in _DOUBLE:
            return self._quoted(_DOUBLE[character])
        if self._text.startswith("$'", self._at):
            self._at += 1
            return self._quoted("'", expands=False, escapes=True)
        if character in _SINGLE and not _APOSTROPHE.match(self._text, self._at):
            return self._quoted(_SINGLE[character], expands=False)
        plain = self._take(_PLAIN)
        return [Part(plain[0])] if plain else []

    def _quoted(self, closers: str | None, *, expands: bool = True, escapes: bool = False) -> list[Part]:
        """With no closers, the quotes stand around the whole text."""
        line, parts = self._line_now(), []
        self._at += bool(closers)
        while (character := self._next()) not in (closers or ""):
            following = self._text[self._at + 1 : self._at + 2]
            if escapes and character == "\\":
                parts.append(Part(_ESCAPES.get(following, following), is_quoted=True))
                self._at += 2
            elif expands and self._escapes_in_quotes(character, following):
                parts.append(Part(following.strip("\n"), is_quoted=True))
                self._at += 2
            elif expands and (reference := self._reference()):
                parts.append(Part(reference, is_quoted=True, is_reference=True))
            elif (plain := self._take(_QUOTED_PLAIN)) and (closers or character != '"'):
                parts.append(Part(plain[0], is_quoted=True))
        if closers and not character:
            raise ShellError(f"line {line}: a quote is opened and never closed; paste the whole command")
        self._at += 1
        return parts or [Part("", is_quoted=True)]

    def _escapes_in_quotes(self, character: str, following: str) -> bool:
        if self._dialect.is_windows:
            return (character, following) == ("\\", '"') or (character == "`" == self._dialect.escape)
        return character == "\\" and following in ('"', "\\", "$", "`", "\n")


def _plain(text: str) -> Word:
    return Word([Part(text)])


def _is_header(words: list[Word]) -> bool:
    """What follows `case WORD in` or `function NAME` may stand on the same line."""
    return (len(words) == 3 and (words[0].text, words[2].text) == ("case", "in")) or (
        len(words) == 2 and words[0].text == "function"
    )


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
