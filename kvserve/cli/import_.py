"""`kvserve import`."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import paint, print_json, printable, wrap
from kvserve.core.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from kvserve.importing.records import Server

_SOURCE_HELP = (
    "A script, compose file, Kubernetes manifest, production-stack values, Ollama Modelfile, "
    "llama-swap config or engine's config file; - or nothing for standard input; "
    "or, after --, the command itself."
)


def run(
    source: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE | -- COMMAND...]", help=_SOURCE_HELP, show_default=False),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option("--server", metavar="NAME", help="Which of several servers: its name or number."),
    ] = None,
    backend: Annotated[
        str | None,
        typer.Option("--backend", metavar="NAME", help="Whose settings these are, if the text does not say."),
    ] = None,
    engine_version: Annotated[
        str | None,
        typer.Option(
            "--engine-version", metavar="RELEASE", help="The release that it ran on, whose defaults count."
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 if anything was lost or is wrong.")
    ] = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Turn an existing launch command into a profile. Nothing is run."""
    from kvserve.importing.choice import choose, listing
    from kvserve.importing.translation import translate
    from kvserve.planning.facts import Gatherer

    written_for = Gatherer(engine_version=engine_version).release
    servers = _servers(source or ["-"], backend)
    if len(servers) > 1 and server is None and sys.stdin.isatty() and sys.stderr.isatty() and not as_json:
        print(printable(listing(servers)), "Which server? ", sep="\n", end="", file=sys.stderr, flush=True)
        server = sys.stdin.readline().strip() or None
    imported = translate(choose(servers, server), written_for)
    if as_json:
        notes = [
            {"severity": each.severity.value, "field": each.field, "message": each.message}
            for each in imported.notes
        ]
        release = imported.release and str(imported.release)
        print_json({"schema_version": 1, "engine_version": release, "profile": imported.tree, "notes": notes})
    else:
        print(imported.text(), end="", flush=True)
        for note in sorted(imported.notes, key=lambda note: note.severity == "warning"):
            # The profile has every note as a comment. One that explains a key belongs only there.
            if note.severity == "info" and (note.field or sys.stdout.isatty()):
                continue
            label, style = f"{note.severity.value}:", "yellow" if note.severity == "warning" else "dim"
            text = wrap(note.message, f"{label} ", "  ")
            print(text.replace(label, paint(label, style, sys.stderr), 1), file=sys.stderr)
    if strict and any(note.severity == "warning" for note in imported.notes):
        raise typer.Exit(ExitCode.NO)


def _servers(source: list[str], backend: str | None) -> "list[Server]":
    from kvserve.core.engines import parse_backend
    from kvserve.core.textfile import read_text
    from kvserve.importing.discovery import servers_in_text, servers_in_words
    from kvserve.importing.records import MAX_INPUT_BYTES, Reading

    try:
        engine = parse_backend(backend or "auto")
    except ValueError as error:
        raise UsageError(f"--backend: {error}") from None
    reading = Reading("the command", Path(), None if engine == "auto" else engine)
    first = source[0]
    if len(source) > 1:
        return servers_in_words(source, reading)
    if first == "-":
        reading.source = "standard input"
        if sys.stdin.isatty():
            print("Paste the command, then press Ctrl-D on a line of its own.", file=sys.stderr)
    elif (" -" in first or " serve " in first) and not os.path.exists(os.path.expanduser(first)):  # noqa: PTH110, PTH111
        return servers_in_text(first, reading)  # a whole command in quotes
    else:
        reading.source, reading.folder = first, Path(os.path.expanduser(first)).parent  # noqa: PTH111
    return servers_in_text(read_text(first, MAX_INPUT_BYTES), reading)
