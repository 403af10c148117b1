"""A comparison on the terminal: its progress, then its tables."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from kvserve.cli.output import paint, printable, width, wrap
from kvserve.compare import tables
from kvserve.compare.results import Comparison, Verdict
from kvserve.compare.session import Progress

_STYLES = {Verdict.WITHIN_NOISE: "green", Verdict.DRIFT: "yellow", Verdict.DEGRADED: "red"}
_GAP = "  "
_LONGEST_LABEL = 24


@contextmanager
def progress_display() -> Iterator[Progress]:
    """A bar on a terminal; else one line for each step."""
    if not sys.stderr.isatty():
        shown = [""]

        def log(step: str, share: float) -> None:
            if step != shown[0]:
                shown[0] = step
                print(f"{share:4.0%} {printable(step)}", file=sys.stderr, flush=True)

        yield log
        return
    columns = (
        bars.BarColumn(20),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.description}", markup=False),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("", total=1)
        yield lambda step, share: bar.update(task, description=printable(step), completed=share)


def print_comparison(comparison: Comparison) -> None:
    blocks = ["\n".join(wrap(text, f"{name:<9}") for name, text in tables.describe_run(comparison))]
    shown = [
        tables.memory_table(comparison),
        tables.quality_table(comparison),
        *tables.latency_tables(comparison),
    ]
    blocks += [_table(table) for table in (*shown, tables.load_table(comparison)) if table.rows]
    blocks.append("\n".join(wrap(note, "- ") for note in tables.remarks(comparison)))
    blocks.append(_verdicts(comparison))
    blocks.append(paint(wrap(comparison.recommendation, "Recommendation: ", "  "), "bold"))
    print("\n\n".join(filter(None, blocks)))


def _verdicts(comparison: Comparison) -> str:
    lines = []
    indent = min(_LONGEST_LABEL, max(len(variant.label) for variant in comparison.variants))
    for variant in comparison.variants:
        verdict = tables.verdict_of(variant)
        gated = comparison.max_kl is not None and variant.started and not variant.passed
        text = f"{verdict}. {variant.reason}" + (
            f" It fails --max-kl {comparison.max_kl:g}." if gated else ""
        )
        label = f"{printable(variant.label):<{indent}}{_GAP}"
        style = "red" if variant.cause else _STYLES.get(variant.verdict, "bold")
        rest = wrap(text, label, " " * (indent + len(_GAP))).removeprefix(label)
        lines.append(label + rest.replace(verdict, paint(verdict, style), 1))
    return "\n".join(lines)


def _table(table: tables.Table) -> str:
    """Columns that do not fit beside each other continue in a table below."""
    rows = [[printable(cell) for cell in row] for row in (("", *table.columns), *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    groups: list[list[int]] = []
    for column in range(1, len(widths)):
        if not groups or sum(widths[at] + len(_GAP) for at in (0, *groups[-1], column)) > width():
            groups.append([])
        groups[-1].append(column)

    def line(row: Sequence[str], group: Sequence[int]) -> str:
        return _GAP.join(["", row[0].ljust(widths[0]), *(row[at].rjust(widths[at]) for at in group)])

    lines = [paint(table.title, "bold")]
    for group in groups:
        lines += [paint(line(rows[0], group), "dim"), *(line(row, group) for row in rows[1:])]
    return "\n".join(lines)
