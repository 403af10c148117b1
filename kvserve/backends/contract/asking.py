"""The contract for an engine's `ask.py`: put a command to the installed engine, with no weights loaded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from kvserve.backends import load_part
from kvserve.backends.contract.records import Answer, Decision, Engine
from kvserve.core.launch import Launch
from kvserve.core.records import record


@record
class Question:
    decision: Decision
    """Its model and companions are paths on this machine. Those from the hub have no weights there."""
    launch: Launch
    earlier: Answer | None = None
    """The answer that does not cover this decision."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """What follows the engine's own command."""
        return self.launch.argv[len(self.decision.request.engine.command) :]


@record
class Refusal:
    """One of the engine's own checks turned the command down."""

    words: str


class ProbeError(Exception):
    """The probe failed, which says nothing about the command. The text follows a colon."""


Outcome = Answer | Refusal | ProbeError


class Ended(NamedTuple):
    code: int | None
    """Negative for a signal."""
    output: str
    """Standard output and error together."""


class Run(Protocol):
    def __call__(self, argv: Sequence[str], env: Mapping[str, str]) -> Ended:
        """Run in the engine's environment plus `env`. It raises ProbeError at the deadline."""


class Asker(ABC):
    seconds: ClassVar[float]
    """The deadline for each question."""

    def obstacle(self, engine: Engine, decision: Decision) -> str | None:
        """Why this installed engine cannot speak for the plan. The text follows a colon."""
        return None

    @abstractmethod
    def ask(self, engine: Engine, questions: Sequence[Question], run: Run, scratch: Path) -> list[Outcome]:
        """One outcome for each question. It may raise ProbeError for all of them."""

    def covers(self, answer: Answer, decision: Decision) -> bool:
        """Whether the answer is exact for the decision, which may have another context or placement."""
        return True


def asker_for(backend: str) -> Asker | None:
    asker: Asker | None = load_part(backend, "ask", "ASKER")
    return asker
