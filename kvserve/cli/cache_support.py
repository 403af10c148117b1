"""Which cache types work on a GPU, as a sentence about FP8 and a table with its reasons."""

from collections import defaultdict
from collections.abc import Iterable

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Engine
from kvserve.cli.output import print_table, width, wrap
from kvserve.planning.support import NO_SUCH_TYPE, Support

Engines = dict[Backend, Engine]
Grid = dict[str, dict[Backend, Support]]

_FP8 = ("fp8_e4m3", "fp8_e5m2")
_BEST_FIRST = ("yes", "unknown", "cpu", "no", "absent")
_ROOMY_WIDTH = 80
# The remarks of `Backend.remark` that make a "yes" worth less.
_CAVEATS = {
    "storage only": "Storage only: it saves memory, but attention still computes in 16 bits.",
    "without flash attention": "It runs without flash attention.",
    "GPU kernel not confirmed": "This build may lack the GPU kernel, and then attends on the CPU.",
    "converted to f16 at each step": "The cache is converted to f16 at each step, which costs time.",
    "on the CPU": "It runs on the CPU, and leaves the GPU unused.",
}


def listed(names: Iterable[str], word: str = "and") -> str:
    *others, last = names
    return f"{', '.join(others)} {word} {last}" if others else last


def fp8_answer(grid: Grid, engines: Engines, gpu: str | None, *, is_local: bool) -> str:
    """Every engine is named once. The first sentence is the best that any of them offers."""
    groups: dict[str, list[Backend]] = defaultdict(list)
    names = {}
    for backend, engine in engines.items():
        usual, other = (_standing(grid[kind][backend], has_gpu=bool(gpu)) for kind in _FP8)
        standing = min(usual, other, key=_BEST_FIRST.index)
        groups[standing].append(backend)
        names[backend] = backend.title + f" (only as {_FP8[1]})" * (standing != usual and standing != "no")
        if standing == "absent":
            names[backend] += f" {engine.release}"

    def named(standing: str, word: str = "and") -> str:
        return listed((names[backend] for backend in groups[standing]), word)

    subject = "An FP8 cache" if gpu else "With no GPU to use, an FP8 cache"
    place, sentences = f"on {gpu or 'the CPU'}", []
    for standing, verb, word in (
        ("yes", "works", "and"),
        ("unknown", "may work", "and"),
        ("no", "does not work", "or"),
    ):
        if standing in groups:
            sentences.append(" ".join(filter(None, (subject, verb, place, f"with {named(standing, word)}."))))
            subject, place = "It", ""
    if place:
        sentences.append(f"{subject} does not work {place}.")
    if "cpu" in groups:
        sentences.append(f"With {named('cpu')} it runs only on the CPU.")
    if "absent" in groups:
        sentences.append(f"{named('absent')} {'has' if len(groups['absent']) == 1 else 'have'} no FP8 type.")
    if "yes" not in groups and (others := _q8_engines(grid, has_gpu=bool(gpu))):
        sentences.append(f"The 8-bit type q8_0 works with {listed(others)}.")
    elif is_local and "yes" in groups and not any(engines[each].is_installed for each in groups["yes"]):
        sentences.append("No engine that runs it is installed here.")
    return " ".join(sentences)


def _standing(cell: Support, *, has_gpu: bool) -> str:
    if cell is NO_SUCH_TYPE:
        return "absent"
    return "cpu" if cell.verdict == "yes" and has_gpu and not cell.gpus else cell.verdict


def _q8_engines(grid: Grid, *, has_gpu: bool) -> list[str]:
    return [each.title for each, cell in grid["q8_0"].items() if _standing(cell, has_gpu=has_gpu) == "yes"]


class Reasons:
    """Footnotes. Those that differ only in the cache type are one."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, None]] = {}

    def mark(self, reason: str, kind: str) -> str:
        pattern = reason.replace(kind, "\0")
        self._kinds.setdefault(pattern, {})[kind] = None
        return f"[{list(self._kinds).index(pattern) + 1}]"

    def lines(self) -> list[str]:
        return [
            wrap(pattern.replace("\0", listed(kinds, "or")), f"[{number}] ")
            for number, (pattern, kinds) in enumerate(self._kinds.items(), 1)
        ]


def print_grid(grid: Grid, engines: Engines, reasons: Reasons, *, has_gpu: bool) -> None:
    is_narrow = width() < _ROOMY_WIDTH

    def text(kind: str, backend: Backend) -> str:
        if (cell := grid[kind][backend]) is NO_SUCH_TYPE:
            return "-"
        # An engine that does not run here at all has one reason for every type.
        plain = grid.get("16bit", {}).get(backend, cell)
        cell = plain if plain.verdict == cell.verdict == "no" else cell
        if cell.finding:
            word = "?" if is_narrow and cell.verdict == "unknown" else cell.verdict
            return f"{word} {reasons.mark(f'{cell.reason} ({cell.finding.code})', kind)}"
        caveat = _CAVEATS.get(cell.reason.partition(",")[0]) if has_gpu else None
        return f"yes {reasons.mark(caveat, kind)}" if caveat else "yes"

    titles = ["-\n".join(each.title.rsplit("-", 1)) if is_narrow else each.title for each in engines]
    rows = [[kind, *(text(kind, backend) for backend in engines)] for kind in grid]
    print_table(["cache", *titles], rows)
