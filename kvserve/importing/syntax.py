"""A script's commands as a tree. Pasted text has prose and loose ends, so nothing here is an error."""

from dataclasses import dataclass, field

from kvserve.importing.lexer import POSIX, Command, Dialect, Lexer, ShellError, Word
from kvserve.importing.records import MAX_NESTING, Reading

_ARM_ENDS = (";;", ";&", ";;&")


@dataclass
class Arm:
    """A branch of `if`, which has a test unless it is `else`, or of `case`, which has patterns."""

    name: str
    line: int
    test: "list[Node]" = field(default_factory=list)
    patterns: list[Word] = field(default_factory=list)
    body: "list[Node]" = field(default_factory=list)


@dataclass
class Branching:
    line: int
    arms: list[Arm]
    subject: Word | None = None
    """What a `case` compares."""


@dataclass
class Loop:
    line: int
    test: "list[Node]"
    body: "list[Node]"


@dataclass
class ForEach:
    header: list[Word]
    body: "list[Node]"


@dataclass
class Function:
    name: str
    body: "Node"


@dataclass
class Group:
    mark: str
    """{ or (, ! before a test, or | for a pipeline."""
    body: "list[Node]"


@dataclass
class Chain:
    line: int
    first: "Node"
    rest: "list[tuple[str, Node]]"
    """Each with the && or || before it."""


Node = Command | Branching | Loop | ForEach | Function | Group | Chain


def parse(
    text: str, reading: Reading, dialect: Dialect = POSIX, *, root_prompts: bool = False, line: int = 1
) -> tuple[list[Node], ShellError | None]:
    """As much as can be read, and what ended that early."""
    commands, error = [], None
    try:
        for command in Lexer(text, reading, dialect, root_prompts=root_prompts, line=line).commands():
            commands.append(command)
    except ShellError as caught:
        error = caught
    return [*commands] if dialect.is_windows else _Parser(commands).until(), error


class _Parser:
    def __init__(self, commands: list[Command]) -> None:
        self._left = commands[::-1]

    def until(self, *ends: str) -> list[Node]:
        nodes = []
        while self._left and self._left[-1].mark not in ends:
            nodes.append(self._chain())
            if self._take(";", "&"):
                self._skip_gaps()
        return nodes

    def _take(self, *marks: str) -> Command | None:
        return self._left.pop() if self._left and self._left[-1].mark in marks else None

    def _skip_gaps(self) -> None:
        while self._take(";"):
            pass

    def _block(self, end: str) -> list[Node]:
        self._skip_gaps()
        body = self.until(end)
        self._take(end)
        return body

    def _chain(self) -> Node:
        chain = Chain(self._left[-1].line, self._pipeline(), [])
        while operator := self._take("&&", "||"):
            chain.rest.append((operator.mark, self._pipeline()))
        return chain if chain.rest else chain.first

    def _pipeline(self) -> Node:
        if self._take("!"):
            return Group("!", [self._pipeline()])
        nodes = [self._node()]
        while self._take("|", "|&"):
            nodes.append(self._node())
        return Group("|", nodes) if len(nodes) > 1 else nodes[0]

    def _node(self) -> Node:
        self._skip_gaps()
        if not self._left:
            return Group("{", [])
        first = self._left.pop()
        words = [word.text for word in first.words[:4]]
        match first.mark or words:
            case "if":
                return self._if(first)
            case "while" | "until":
                test = self._block("do")
                return Loop(
                    first.line, [Group("!", test)] if first.mark == "until" else test, self._block("done")
                )
            case "{" | "(":
                return Group(first.mark, self._block("}" if first.mark == "{" else ")"))
            case ["case", _, "in"]:
                return self._case(first)
            case ["for" | "select", _, *_] if self._follows(";", "do"):
                return ForEach(first.words, self._block("done"))
            case ["function", name]:
                self._follows(";", "(", ")")
                return Function(name, self._node())
            case [name] if self._follows("(", ")"):
                return Function(name, self._node())
        return first

    def _follows(self, *marks: str) -> bool:
        follows = tuple(command.mark for command in self._left[: -len(marks) - 1 : -1]) == marks
        if follows:
            del self._left[-len(marks) :]
        return follows

    def _if(self, first: Command) -> Branching:
        arms, keyword = [], first
        while True:
            arm = Arm("then" if keyword is first else keyword.mark, keyword.line)
            arm.test = [] if keyword.mark == "else" else self._block("then")
            self._skip_gaps()
            arm.body = self.until("elif", "else", "fi")
            arms.append(arm)
            if not (following := self._take("elif", "else")):
                self._take("fi")
                return Branching(first.line, arms)
            keyword = following

    def _case(self, first: Command) -> Branching:
        arms: list[Arm] = []
        falling: list[Arm] = []
        testing_on: list[int] = []
        self._skip_gaps()
        while self._left and not self._take("esac"):
            line, patterns = self._left[-1].line, []
            while self._left and not self._take(")"):
                patterns += self._left.pop().words
            self._skip_gaps()
            name = "".join(pattern.text[:40] for pattern in patterns[:1]) or '""'
            arms.append(Arm(name, line, patterns=patterns, body=self.until(*_ARM_ENDS, "esac")))
            for earlier in falling:
                earlier.body.append(Group("{", arms[-1].body[:]))
            end = self._take(*_ARM_ENDS)
            falling = [*falling, arms[-1]][-MAX_NESTING:] if end and end.mark == ";&" else []
            testing_on += [len(arms)] if end and end.mark == ";;&" else []
            self._skip_gaps()
        for done in testing_on[-MAX_NESTING:]:
            arms[done - 1].body += [Branching(first.line, arms[done:], first.words[1])] if arms[done:] else []
        return Branching(first.line, arms, first.words[1])
