"""Plain terminal output. Importing rich would cost a check more time than the check itself."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal, TextIO

from kvserve.core.errors import KvserveError
from kvserve.core.findings import Finding, set_arguments

_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_SEVERITY_STYLES = {"error": "red", "warning": "yellow", "info": "dim"}
_WIDEST = 100
_UNBROKEN_SPACE = re.compile(r"(?<=\d) (?=[KMGT]iB\b)|(?<=--set) ")
# As mere information, these ask nothing of the user, and the engine starts as the profile says.
ROUTINE_CODES = {
    *("cache-type-chosen", "context-chosen", "model-shape-used", "weights-estimated"),
    *("hub-unreachable", "vllm-fp8-storage-only", "vllm-fp8-unscaled", "sglang-scales-default"),
    *("sglang-converted", "llamacpp-one-slot", "llamacpp-logprobs-off", "llamacpp-fraction-is-a-budget"),
}


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    is_terminal = (stream or sys.stdout).isatty() and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if is_terminal and not os.environ.get("NO_COLOR") else text


def width() -> int:
    return max(40, min(_WIDEST, shutil.get_terminal_size().columns))


def printable(text: str) -> str:
    """Text from a model's files or an engine must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def wrap(text: str, first: str = "", rest: str | None = None) -> str:
    indent = " " * len(first) if rest is None else rest
    return textwrap.fill(
        _UNBROKEN_SPACE.sub("\0", printable(text)),
        width(),
        initial_indent=first,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def columns(rows: Sequence[Sequence[str]], indent: str = "  ", stream: TextIO | None = None) -> list[str]:
    """No cell is broken, so that each can be copied. Only the last cell of a row may hold colour."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
    return [paint(lines[0], "dim", stream), *lines[1:]]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, numbers: bool = False) -> None:
    """Cells that start with yes, no or unknown get that word in colour."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for at, heading in enumerate(headings):
        side: Literal["left", "right"] = "right" if numbers and at else "left"
        table.add_column(Text(heading), justify=side, overflow="fold", no_wrap=at == 0)
    for row in rows:
        cells = [Text(printable(cell)) for cell in row]
        for cell in cells:
            for word, style in (("yes", "green"), ("no", "red"), ("unknown|tight", "yellow")):
                cell.highlight_regex(rf"^({word})\b", style)
        table.add_row(*cells)
    console = Console(width=width(), highlight=False)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_findings(findings: Iterable[Finding], stream: TextIO) -> None:
    """Routine ones are folded into a last line of codes."""
    folded = []
    for finding in findings:
        if finding.severity == "info" and finding.code in ROUTINE_CODES:
            folded.append(finding.code)
            continue
        label = paint(finding.severity.value, _SEVERITY_STYLES[finding.severity], stream)
        mark = " (accepted)" * finding.accepted
        lines = [f"{label} {paint(finding.code, 'bold', stream)}{mark}", wrap(finding.message, "  ")]
        if finding.fix:
            lines.append(wrap(finding.fix, "  Fix: "))
        if changes := finding.shown_set:
            lines.append(f"       {paint(printable(set_arguments(changes)), 'cyan', stream)}")
        print("\n".join(lines), file=stream)
    if folded:
        codes = wrap(", ".join(dict.fromkeys(folded)), "Notes for `kvserve explain`: ", "  ")
        print(paint(codes, "dim", stream), file=stream)


def error_text(error: KvserveError) -> str:
    first, *others = str(error).splitlines() or [""]
    headline = wrap(first, "error: ", "  ").removeprefix("error")
    # A command to paste stays on one line.
    rest = (
        f"  {printable(line[2:])}" if line.startswith("$ ") else wrap(line, "  ", "    ") for line in others
    )
    return "\n".join([paint("error", "red", sys.stderr) + headline, *rest])


def report_error(error: KvserveError, *, as_json: bool) -> None:
    # In a log, one problem stays on one line.
    print(error_text(error) if sys.stderr.isatty() else f"error: {printable(str(error))}", file=sys.stderr)
    if as_json:
        print_json({"schema_version": 1, "ok": False, "error": str(error)})
