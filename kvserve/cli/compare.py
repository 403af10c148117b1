"""`kvserve compare`."""

import signal
import sys
from typing import Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_json, printable, wrap
from kvserve.core import units
from kvserve.core.errors import ExitCode, UsageError

_INTERRUPTED = 130
_MOST_AT_ONCE = 1024


def _text(name: str, metavar: str, help_text: str) -> object:
    return typer.Option(name, metavar=metavar, help=help_text, show_default=False)


def run(
    profiles: Annotated[
        list[str],
        typer.Argument(metavar="PROFILE...", help="One profile, or several to compare with the first."),
    ],
    vary: Annotated[
        list[str] | None,
        _text(
            "--vary",
            "KEY=A,B,C",
            "Values to compare with the first. Repeatable. Default: 16bit and the profile's own.",
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer and shorter prompts.")] = False,
    prompts: Annotated[
        str | None,
        _text("--prompts", "FILE", "Your own prompts too: text, or JSON Lines with expected strings."),
    ] = None,
    input_lengths: Annotated[
        str | None, _text("--input-lengths", "N,N", "Prompt lengths to time, such as 1k,8k.")
    ] = None,
    concurrency: Annotated[
        str | None, _text("--concurrency", "N,N", "Requests to send at once, such as 1,8.")
    ] = None,
    max_kl: Annotated[
        str | None, _text("--max-kl", "NATS", "Exit 1 unless every variant's KL is at most this.")
    ] = None,
    write_best: Annotated[
        str | None, _text("--write-best", "FILE", "Save the smallest setting that passed as a profile.")
    ] = None,
    out: Annotated[
        str | None, _text("--out", "DIR", "Where results.json and report.html go. Default: the state folder.")
    ] = None,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Measure what cache settings cost: memory, speed and quality."""
    from kvserve.cli.compare_output import print_comparison, progress_display
    from kvserve.compare import saving
    from kvserve.compare.prompts import read_prompts
    from kvserve.compare.session import Asked, Session

    if [*profiles, prompts].count("-") > 1:
        raise UsageError("only one input can be standard input; put the others in files")
    asked = Asked(
        profiles=[shared.profile_from(source, backend, assignments) for source in profiles],
        vary=vary or (),
        quick=quick,
        prompts=read_prompts(prompts) if prompts is not None else (),
        input_lengths=_counts("--input-lengths", input_lengths, units.GIB),
        concurrency=_counts("--concurrency", concurrency, _MOST_AT_ONCE),
        max_kl=None if max_kl is None else _limit(max_kl),
        command=["kvserve", *sys.argv[1:]],
    )
    session = Session(asked)
    comparison = session.comparison
    best_path = saving.prepare_best(write_best) if write_best is not None else None
    folder = saving.prepare_folder(out, comparison.name)
    interrupted = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_display() as progress:
            session.run(folder, progress)
    except KeyboardInterrupt:
        interrupted = True
    written = [("results", folder / saving.RESULTS), ("report", folder / saving.PAGE)]
    if as_json:
        print_json(comparison.as_json())
    else:
        print_comparison(comparison)
    if best_path and session.best:
        for note in saving.write_best(comparison, session.best, best_path):
            print(wrap(note, "warning: ", "  "), file=sys.stderr)
        written.append(("profile", best_path))
    sys.stdout.flush()
    lines = [f"{name:<8} {printable(str(path))}" for name, path in written]
    print("", *lines, sep="\n", file=sys.stderr)
    if interrupted:
        raise typer.Exit(_INTERRUPTED)
    if not comparison.is_measured:
        raise typer.Exit(ExitCode.ENGINE_FAILED if session.engine_failed else ExitCode.NO)
    raise typer.Exit(ExitCode.OK if comparison.ok and (session.best or not best_path) else ExitCode.NO)


def _counts(option: str, text: str | None, most: int) -> list[int]:
    try:
        counts = [units.parse_tokens(part) for part in (text or "").replace(",", " ").split()]
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    if text is not None and not (counts and max(counts) <= most):
        raise UsageError(f"{option}: write numbers from 1 to {most}, with commas between them")
    return counts


def _limit(text: str) -> float:
    try:
        limit = float(text.replace(",", "."))
    except ValueError:
        limit = -1
    if not 0 <= limit < float("inf"):
        raise UsageError(f"--max-kl: cannot use {text!r}; write a number of nats, such as 0.01")
    return limit
