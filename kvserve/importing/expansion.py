"""A script's variables, and its words with their values filled in."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from kvserve.importing.arithmetic import calculate
from kvserve.importing.lexer import Lexer, Part, Word
from kvserve.importing.records import STEP, Reading
from kvserve.importing.variables import ASSIGNMENT, HOME, NAME, check_depth, reference_end, unresolved

_BRACED = re.compile(
    rf"(?P<prefix>[#!](?=.))?(?:(?i:env):)?(?P<name>{NAME}|\d+|[@*#?$!]|~\w+)(?:\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-=?+]|##?|%%?|//?|,,|\^\^|:|$)(?P<operand>.*)",
    re.DOTALL,
)
_GAP = re.compile(rf"\0(\$(?:{NAME}|\d+))\0")
# These have a value wherever a script runs.
_ALWAYS_SET = re.compile(
    r"\$(E?UID|USER|HOSTNAME|OSTYPE|MACHTYPE|PWD|PATH|SHELL|RANDOM|SECONDS|BASH_\w+|REPLY)"
)
_Piece = tuple[str, bool] | None
"""Text, and whether it is quoted; or the gap between two items of an array."""


@dataclass
class Scope:
    reading: Reading
    output_of: Callable[[str], str]
    file_text: Callable[[str], str | None]
    values: dict[str, str]
    arrays: dict[str, list[str]]
    unknown: set[str]
    """References, such as $KEY, that will have a value which the text does not give."""
    optional: set[str]
    """Variables that the script sets somewhere. Where it has not, such a word of its own is no word."""
    consulted: list[str] = field(default_factory=list)
    """The variables behind each value that was read, in order."""
    origins: dict[str, list[str]] = field(default_factory=dict)
    """The variables behind each variable, and under @VALUE those behind an argument of a function."""

    def fields(self, word: Word, *, splits: bool = True, in_test: bool = False) -> list[str]:
        """An unquoted variable may make a word none, or several."""
        self.reading.spend(STEP)
        alone = re.fullmatch(rf"\$\{{?({NAME})(\[@\])?\}}?", word.text)
        is_optional = alone and alone[1] in self.optional and (alone[2] or not word.parts[0].is_quoted)
        if splits and alone and is_optional and self._items(alone[1], "@") is None:
            return []
        splits = splits and not (word.parts and ASSIGNMENT.match(word.parts[0].text))
        fields: list[list[str]] = [[]]
        for piece in self._pieces(word.parts):
            text, is_quoted = piece or ("", False)
            text = self.by_default(text) if in_test else text
            if piece is None:
                fields.append([])
            elif is_quoted or not splits:
                fields[-1].append(text)
            else:
                blanks = re.escape(self.values.get("IFS", " \t\n").replace("\0", "")) or "\0"
                for run, blank in re.findall(rf"(\0[^\0]*\0|[^{blanks}\0]+)|(.)", text, re.DOTALL):
                    fields[-1] += [run] if run else []
                    fields += [[]] if blank else []
        return ["".join(parts) for parts in fields if parts]

    def text(self, word: Word) -> str:
        return " ".join(self.fields(word, splits=False))

    def pattern(self, parts: list[Part], escape: Callable[[str], str] = glob.escape) -> str:
        pieces = ((self.by_default(text), is_quoted) for text, is_quoted in filter(None, self._pieces(parts)))
        return "".join(escape(text) if is_quoted else text for text, is_quoted in pieces)

    def here_text(self, text: str, depth: int = 0) -> str:
        """Quotes are text here."""
        check_depth(depth)
        parts, at = [], 0
        while mark := re.compile(r"\\[$\\\n]|\0[^\0]*\0|\$").search(text, at):
            end = reference_end(text, mark.start(), self.reading) if mark[0] == "$" else None
            pieces = self._reference(Part(text[mark.start() : end], True), depth) if end else []
            value = "".join(piece[0] if piece else " " for piece in pieces)
            parts += [text[at : mark.start()], value if end else mark[0].removeprefix("\\").strip("\n")]
            at = end or mark.end()
        return "".join(parts) + text[at:]

    def by_default(self, text: str) -> str:
        """Without the variables that nothing sets. What is still missing then cannot be known."""
        return _GAP.sub(
            lambda gap: gap[0] * bool(gap[1] in self.unknown or _ALWAYS_SET.fullmatch(gap[1])), text
        )

    def value(self, name: str) -> str:
        found = self._items(name, None)
        return found[0] if found else unresolved(f"${name}")

    def number(self, expression: str) -> int | None:
        """The value of $((expression)), where it can be known."""
        expression = expression.strip()
        if step := re.fullmatch(rf"({NAME}) *(?:(\+\+|--)|([-+*/]?)=(?!=)(.+))", expression):
            name, twice, operator, operand = step.groups()
            number = self.number(
                f"{name}{twice[0]}1" if twice else f"{name * bool(operator)}{operator}({operand})"
            )
            self.assign(name, unresolved(f"${{{name}}}") if number is None else str(number))
            return number
        spelt = re.sub(rf"\0[^\0]*\0|({NAME})", lambda m: self.value(m[1]) if m[1] else m[0], expression)
        # A shell counts an unset variable as 0. That is a fair default in a test, but not in a size.
        if re.search("[=!]=|(?<![<>])[<>](?![<>])", expression):
            spelt = _GAP.sub(lambda gap: self.by_default(gap[0]) or "0", spelt)
        return calculate(spelt)

    def assign(self, name: str, value: str, origins: Iterable[str] = ()) -> None:
        self.values[name] = value
        self.origins[name] = list(dict.fromkeys(origins)) or [name]

    def forget(self, name: str) -> None:
        """It gets a value when the script runs."""
        self.arrays.pop(name, None)
        self.values[name] = unresolved(f"${name}")
        self.unknown.add(f"${name}")

    def _items(self, name: str, index: str | None) -> list[str] | None:
        """None where it is not set."""
        if name in ("@", "*", "#") or (name.isdecimal() and name != "0"):
            number = int(name[:9]) if name.isdecimal() else 1
            argument = "".join(self.arrays["@"][number - 1 : number])
            self.consulted += self.origins.get(f"@{argument}", [f"${number}"])
            if name == "#":
                return [str(len(self.arrays["@"]))]
            name, index = "@", str(number - 1) if name.isdecimal() else index or name
        else:
            self.consulted += self.origins.get(name, [name])
        scalar = self.values.get(f"{name}[{index}]", self.values.get(name, HOME.get(name)))
        items = self.arrays.get(name, None if scalar is None else [scalar])
        if items and index not in ("@", "*") and f"{name}[{index}]" not in self.values:
            at = self.number(index or "0")
            items = [items[at]] if at is not None and -len(items) <= at < len(items) else None
        elif index not in ("@", "*"):
            items = None if scalar is None else [scalar]
        self.reading.spend(sum(len(item) + 1 for item in items or ()))
        return items

    def _pieces(self, parts: list[Part], depth: int = 0) -> Iterator[_Piece]:
        check_depth(depth)
        for part in parts:
            yield from self._reference(part, depth) if part.is_reference else [(part.text, part.is_quoted)]

    def _reference(self, part: Part, depth: int) -> list[_Piece]:
        written, is_quoted = part.text[1:], part.is_quoted
        if written.startswith("(("):
            number = self.number(self.here_text(written[2:-2], depth + 1))
            return [(unresolved("$((...))") if number is None else str(number), is_quoted)]
        if written.startswith("("):
            return [(self.output_of(written[1:-1]), is_quoted)]
        match = _BRACED.fullmatch(written[1:-1] if written.startswith("{") else written)
        pieces = self._variable(match, is_quoted, depth) if match else None
        return [(unresolved(f"${written[:40]}"), is_quoted)] if pieces is None else pieces

    def _variable(self, match: re.Match[str], is_quoted: bool, depth: int) -> list[_Piece] | None:
        """None where it cannot be known."""
        prefix, name, index, operator, operand = match.groups()
        name = self.value(name) if prefix == "!" and not index else name
        index = index and self.by_default(self.here_text(index, depth + 1)).strip("\"'")
        if "\0" in (index or ""):
            return None
        items, is_list = self._items(name, index), bool({name, index} & {"@", "*"})
        if operator[-1:] in ("-", "=", "+"):
            value = "".join(items or ())
            is_set = bool(self.by_default(value) or (items and ":" not in operator and "\0" not in value))
            if is_set == (operator[-1] == "+"):
                pieces = list(self._pieces(self._operand(operand, is_quoted), depth + 1))
                if operator[-1] == "=":
                    self.assign(name, "".join(piece[0] if piece else " " for piece in pieces))
                return pieces
            items = items if is_set else [""] * (not is_list)
        elif prefix == "#":
            items = (
                None
                if "\0" in "".join(items or ())
                else [str(len((items or []) if is_list else "".join(items or ())))]
            )
        elif items is None:
            items = None if index is not None and not is_list else [unresolved(f"${name}")]
        elif prefix == "!" and index:
            items = [str(at) for at in range(len(items))]
        elif operator == ":" and is_list:
            cut = self._slice(operand, len(items) + (name == "@"))
            items = cut and ([self.value("0")] * (name == "@") + items)[cut]
        elif operator and operator[-1] != "?":
            edited = [self._edited(item, operator, operand) for item in items]
            items = None if None in edited else [item or "" for item in edited]
        if items is None:
            return None
        items = [" ".join(items)] if "*" in (name, index) else items
        return [piece for item in items for piece in (None, (item, is_quoted))][1:]

    def _operand(self, text: str, is_quoted: bool = False) -> list[Part]:
        return Lexer(text, self.reading).operand(is_quoted=is_quoted)

    def _slice(self, operand: str, size: int) -> slice | None:
        first, _, count = self.here_text(operand).partition(":")
        start, length = self.number(first), self.number(count or str(size))
        if start is None or length is None:
            return None
        start += size * (start < 0)
        return slice(start, length if length < 0 else start + length)

    def _edited(self, value: str, operator: str, operand: str) -> str | None:
        """As by ${NAME%pattern} and its likes."""
        self.reading.spend(len(value) ** 2 // 10)
        if "\0" in value or "[:" in operand:
            return None if self.by_default(value) else value
        if operator in (",,", "^^"):
            return value.lower() if operator == ",," else value.upper()
        if operator == ":":
            cut = self._slice(operand, len(value))
            return cut and value[cut]
        if operator[0] == "/":
            old, new, *_ = [*re.split(r"(?<!\\)/", operand, maxsplit=1), ""]
            old, new = self.pattern(self._operand(old)), self.text(Word(self._operand(new)))
            is_plain = re.fullmatch(r"[^*?[#%\0]+", old)
            return value.replace(old, new, 1 if operator == "/" else -1) if is_plain else None
        pattern = self.pattern(self._operand(operand))
        if "\0" in pattern:
            return None
        cuts = range(len(value) + 1)[:: 1 if operator in ("#", "%%") else -1]
        if operator[0] == "#":
            return next((value[cut:] for cut in cuts if fnmatchcase(value[:cut], pattern)), value)
        return next((value[:cut] for cut in cuts if fnmatchcase(value[cut:], pattern)), value)
