"""What a supervisor tells the world."""

from dataclasses import dataclass

from kvserve.runstate.record import Record


@dataclass(frozen=True)
class Event:
    kind: str
    """A state's name, or phase, verified, cache or warning."""
    message: str


class Observer:
    """Told what happens. No method may block."""

    pulse_seconds = 1.0

    def event(self, event: Event, record: Record) -> None:
        pass

    def pulse(self, record: Record) -> None:
        """The state machine is running."""

    def output(self, data: bytes) -> None:
        """Whole lines of the engine's output, with secrets masked."""
