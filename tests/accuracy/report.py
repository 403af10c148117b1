"""One line of the accuracy table."""

from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Row:
    reference: str
    bar: str
    cases: int
    result: str
    holds: bool
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Log:
    name: str
    error: float
    remark: str = ""
    """It is printed, and has no part in the verdict."""
    is_fair: bool = True

    def __str__(self):
        figure = f"{self.name}: {self.error:+.1%}{'' if self.is_fair else ' (not judged)'}"
        return f"{figure}, {self.remark}" if self.remark else figure


def bounded_row(reference, logs, *, typical, worst, unfair=""):
    """Holds by the median and the worst error of the fair logs. `unfair` is what sets the others apart."""
    judged = [abs(log.error) for log in logs if log.is_fair]
    others = [abs(log.error) for log in logs if not log.is_fair]
    result = f"median {median(judged):.1%}, worst {max(judged):.1%}, of {len(judged)}"
    if others:
        result += f"; not judged: {len(others)} {unfair}, up to {max(others):.1%} off"
    holds = median(judged) <= typical and max(judged) <= worst
    bar = f"median within {typical * 100:g}%, worst within {worst * 100:g}%"
    return Row(reference, bar, len(logs), result, holds, tuple(map(str, logs)))
