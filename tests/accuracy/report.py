"""One line of the accuracy table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    reference: str
    bar: str
    cases: int
    result: str
    holds: bool
    notes: tuple[str, ...] = ()
