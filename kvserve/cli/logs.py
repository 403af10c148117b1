"""`kvserve logs`."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from kvserve.cli.output import printable

NameArgument = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="The server. Optional when there is one.")
]


def run(
    name: NameArgument = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the server stops.")] = False,
    lines: Annotated[
        int | None, typer.Option("--lines", "-n", metavar="N", min=0, help="Only the last N lines.")
    ] = None,
) -> None:
    """Print a server's log: the engine's output, and kvserve's events."""
    from kvserve.runstate.logfile import read_lines
    from kvserve.runstate.record import Folder, find_record
    from kvserve.supervise.drain import lines_of

    folder = Folder(find_record(name).name)

    def goes_on() -> bool:
        sys.stdout.flush()
        return follow and folder.is_supervised()

    with suppress(KeyboardInterrupt):
        for line in read_lines(folder.log, lines, goes_on):
            print(printable("\n".join(lines_of(line))))
