"""`kvserve status`."""

import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_json, printable
from kvserve.core.errors import UsageError

if TYPE_CHECKING:
    from kvserve.runstate.record import Record

_REDRAW_SECONDS = 1


def run(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: every server.")] = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")] = False,
    stopped_too: Annotated[bool, typer.Option("--all", "-a", help="List stopped servers too.")] = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Show running servers: state, verified settings and cache health."""
    if watch and as_json:
        raise UsageError("--json prints one document, so it cannot go with --watch")
    if as_json:
        documents = [record.as_json() for record in _records(name, stopped_too)]
        print_json(documents if name is None else documents[0])
    elif watch:
        with suppress(KeyboardInterrupt):
            _watch(name, stopped_too)
    else:
        print(_text(_records(name, stopped_too)))


def warn_of(error: UsageError) -> None:
    print(f"warning: {printable(str(error))}", file=sys.stderr)


def _records(name: str | None, stopped_too: bool, *, is_repeat: bool = False) -> "list[Record]":
    from kvserve.runstate.record import State, all_records, find_record

    if name is not None:
        return [find_record(name)]
    records = all_records() if is_repeat else all_records(warn_of)
    return [record for record in records if stopped_too or record.state is not State.STOPPED]


def _text(records: "list[Record]") -> str:
    from kvserve.cli.server_report import details, overview

    if not records:
        return "No server is running. Start one with `kvserve up PROFILE`."
    return "\n".join(details(records[0]) if len(records) == 1 else overview(records))


def _watch(name: str | None, stopped_too: bool) -> None:
    """A terminal is redrawn; anything else gets the report again when it changes."""
    shown = None
    while True:
        records = _records(name, stopped_too, is_repeat=shown is not None)
        if sys.stdout.isatty():
            print(f"\x1b[H\x1b[J{_text(records)}", flush=True)
        elif records != shown:
            print(f"{_text(records)}\n", flush=True)
        shown = records
        time.sleep(_REDRAW_SECONDS)
