"""`kvserve health`."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import typer

from kvserve.cli import options as shared
from kvserve.cli.logs import NameArgument
from kvserve.cli.output import print_json, printable
from kvserve.core.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from kvserve.runstate.record import Record

_PROBE_SECONDS = 1


def run(name: NameArgument = None, as_json: shared.JsonOption = False) -> None:
    """Exit 0 if a server is ready, else 1. For container health checks."""
    from kvserve.runstate.record import find_record

    try:
        record = find_record(name)
        (is_healthy, words), url = _judge(record), record.url
    except UsageError as error:  # Docker reserves exit code 2
        is_healthy, words, url = False, str(error), None
    with suppress(UsageError, BrokenPipeError):  # the exit code is the answer, even if nothing can be printed
        if as_json:
            print_json({"schema_version": 1, "ok": is_healthy, "message": words, "url": url})
        else:
            print(printable(words))
        sys.stdout.flush()
    raise typer.Exit(ExitCode.OK if is_healthy else ExitCode.NO)


def _judge(record: "Record") -> tuple[bool, str]:
    from kvserve.runstate.record import State
    from kvserve.supervise.client import Client, is_alive

    if record.state is State.READY and record.alive_url:
        # The record can be a probe behind. Whether a slow engine is busy or hung, only its supervisor knows.
        reply = Client(record.alive_url, _PROBE_SECONDS)("")
        if not (is_alive(reply) or reply.timed_out):
            return False, f"{record.name}: the engine does not answer"
    detail = f" ({record.detail.splitlines()[0]})" if record.detail else ""
    return record.state is State.READY, f"{record.name}: {record.state}{detail}"
