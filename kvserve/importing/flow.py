"""Follow a script's branches, loops and functions. What a single command does is left to a subclass."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from kvserve.importing.branches import Fork, Run
from kvserve.importing.conditions import NO, YES, Truth, matches
from kvserve.importing.expansion import Scope
from kvserve.importing.lexer import Command, Word
from kvserve.importing.records import STEP
from kvserve.importing.syntax import Arm, Branching, Chain, ForEach, Function, Group, Loop, Node
from kvserve.importing.variables import NAME

_MOST_ROUNDS = 200
_NO_TESTS = ("cd", "pushd", "echo", "source", ".")
_GUESS = ""
"""Stands among the variables behind a value that depends on a guess."""


class Jump(Exception):
    """exit, return, break or continue."""

    def __init__(self, kind: str, status: Truth = YES) -> None:
        self.kind, self.status = kind, status


class Flow(ABC):
    def __init__(self, scope: Scope, run: Run, source: str) -> None:
        self.scope, self.run, self.source = scope, run, source
        self.functions: dict[str, Node] = {}
        self._loops = 0

    @abstractmethod
    def command(self, command: Command) -> Truth: ...

    @abstractmethod
    def reach(self, line: int) -> Sequence[str]:
        """Go to a line, and name the variables that were filled into it before the script was read."""

    @abstractmethod
    def apart(self, group: Group) -> Truth:
        """A subshell or a pipeline."""

    def follow(self, nodes: Sequence[Node]) -> Truth:
        status = YES
        for node in nodes:
            self.scope.reading.spend(STEP // 8)
            match node:
                case Command():
                    status = self.command(node)
                case Chain():
                    status = self._chain(node)
                case Branching():
                    status = self._branching(node)
                case Function():
                    self.functions[node.name] = node.body
                case Group(mark="{" | "!"):
                    status = ~self.follow(node.body) if node.mark == "!" else self.follow(node.body)
                case Group():
                    status = self.apart(node)
                case _:
                    self._repeat(node)
        return status

    def until(self, nodes: Sequence[Node], *kinds: str) -> Truth:
        try:
            return self.follow(nodes)
        except Jump as jump:
            if jump.kind not in kinds:
                raise
            return jump.status

    def _decide(
        self,
        where: str,
        outcomes: list[str],
        taken: int,
        is_sure: bool,
        since: int,
        names: Sequence[str | None] = (),
    ) -> int:
        consulted = dict.fromkeys(self.scope.consulted[since:])
        is_sure = is_sure and _GUESS not in consulted
        variables = [name for name in consulted if name not in (_GUESS, "0", "BASH_SOURCE", "PWD")]
        if is_sure and (self._loops or not variables):
            return taken
        self.scope.consulted += [] if is_sure else [_GUESS]
        return self.run.take(Fork(f"{where}{self.source}", outcomes, taken, is_sure, variables, names))

    def _holds(self, status: Truth, line: int, since: int) -> bool:
        outcomes = ["fails", "succeeds"]
        return bool(self._decide(f"the test on line {line}", outcomes, status.holds, status.is_sure, since))

    def _chain(self, chain: Chain) -> Truth:
        since, left = len(self.scope.consulted), chain.first
        status = self.follow([left])
        for operator, node in chain.rest:
            is_test = not (isinstance(left, Command) and left.words and left.words[0].text in _NO_TESTS)
            status = Truth(self._holds(status, chain.line, since) if is_test else status.holds)
            since, left = len(self.scope.consulted), node
            if status.holds == (operator == "&&"):
                status = self.follow([node])
        return status

    def _condition(self, nodes: Sequence[Node]) -> Truth:
        """Tests that && and || join make one fork with their `if`."""
        if len(nodes) != 1 or not isinstance(chain := nodes[0], Chain):
            return self.follow(nodes)
        status = self.follow([chain.first])
        for operator, node in chain.rest:
            if status.holds == (operator == "&&"):
                following = self.follow([node])
                status = Truth(following.holds, following.is_sure and status.is_sure)
        return status

    def _branching(self, node: Branching) -> Truth:
        scope, arms = self.scope, node.arms
        since, taken, is_sure = len(scope.consulted), len(arms), True
        scope.consulted += self.reach(node.line)
        subject = node.subject and scope.by_default(scope.text(node.subject))
        for at, arm in enumerate(arms):
            truth = self._condition(arm.test) if subject is None else NO
            for pattern in arm.patterns:
                truth |= matches(subject or "", scope.pattern(pattern.parts))
            is_sure &= truth.is_sure
            if truth.holds:
                taken = at
                break
        outcomes = [
            f"takes its `{arm.name}` branch{f' on line {arm.line}' * (arm.name == 'elif')}" for arm in arms
        ]
        if not any(arm.name in ("else", "*") for arm in arms):
            outcomes.append("takes no branch")
        wishes = [_wish(arm, node.subject) for arm in arms]
        where = f"the `{'case' if node.subject else 'if'}` on line {node.line}"
        chosen = self._decide(where, outcomes, taken, is_sure, since, [wish and wish[1] for wish in wishes])
        if chosen >= len(arms):
            return YES
        if chosen != taken and (wish := wishes[chosen]):
            self._grant(*wish)
        return self.follow(arms[chosen].body)

    def _grant(self, name: str, value: str) -> None:
        """The rest of the script sees the value that leads into the branch."""
        if name == "1":
            self.scope.arrays["@"] = [value, *self.scope.arrays["@"][1:]]
        else:
            self.scope.assign(name, value)

    def _repeat(self, loop: Loop | ForEach) -> None:
        self._loops += 1
        try:
            for _ in self._rounds(loop) if isinstance(loop, Loop) else self._items(loop.header):
                self.until(loop.body, "continue")
        except Jump as jump:
            if jump.kind != "break":
                raise
        finally:
            self._loops -= 1

    def _rounds(self, loop: Loop) -> Iterator[None]:
        """One round stands for all of a loop that waits, or that restarts its server."""
        scope = self.scope
        for _ in range(_MOST_ROUNDS):
            before, found = (dict(scope.values), dict(scope.arrays)), len(self.run.servers)
            scope.reading.spend(len(scope.values))
            status = self._condition(loop.test)
            if not self._holds(status, loop.line, len(scope.consulted)):
                return
            forks = len(self.run.forks)
            yield
            is_waiting = not status.is_sure or (len(self.run.forks) > forks and before[1] == scope.arrays)
            if is_waiting or len(self.run.servers) > found or before == (scope.values, scope.arrays):
                return

    def _items(self, header: list[Word]) -> Iterator[None]:
        scope, name = self.scope, header[1].text
        if name == "((":
            name = next(iter(re.findall(NAME, header[-1].text)), name)
        items = (
            [item for word in header[3:] for item in scope.fields(word)] if header[2:] else scope.arrays["@"]
        )
        is_open = any(re.search(r"[*?\0]|\{\w+\.\.", item) for item in items) and "@" not in header[-1].text
        if is_open or header[0].text == "select" or header[1].text == "((":
            scope.forget(name)
            yield
            return
        for item in list(items):
            scope.assign(name, item)
            yield


def _wish(arm: Arm, subject: Word | None) -> tuple[str, str] | None:
    """The variable and the value that lead into a branch, where that is plain to see."""
    test = arm.test[0].first if arm.test and isinstance(arm.test[0], Chain) else next(iter(arm.test), None)
    words = [word.text for word in test.words] if isinstance(test, Command) else []
    written = f"{subject.text}={arm.name}" if subject else "".join(words[1:4])
    match = re.fullmatch(rf"\$\{{?({NAME}|1)(?::?-[^}}]*)?\}}?==?([\w.-]+)", written)
    return (match[1], match[2]) if match else None
