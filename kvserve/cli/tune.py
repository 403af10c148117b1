"""`kvserve tune`."""

import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_json, printable, wrap
from kvserve.core.errors import ExitCode, UsageError

if TYPE_CHECKING:
    from kvserve.planning.plan import Plan
    from kvserve.profile.loading import Profile
    from kvserve.runstate.record import Record
    from kvserve.tune.tuning import Tuning

_SIGNATURE = "Written by kvserve tune."
_BITS = {"16bit": 16, "8bit": 8, "4bit": 4}


def _option(name: str, metavar: str, help_text: str, most: int | None = None) -> object:
    return typer.Option(name, metavar=metavar, help=help_text, min=most and 1, max=most, show_default=False)


def run(
    source: Annotated[
        str, typer.Argument(metavar="PROFILE|NAME", help="A profile; or, with no trace, a server's name.")
    ],
    trace: Annotated[
        str | None, _option("--trace", "FILE", "Mooncake, Bailian, Azure, BurstGPT or OpenAI-style requests.")
    ] = None,
    block_tokens: Annotated[
        int | None,
        _option("--block-tokens", "N", "Tokens for each hash. Default: 512, or Bailian's 16.", 2**20),
    ] = None,
    clients: Annotated[
        int | None, _option("--clients", "N", "Requests at once. Default: the profile's concurrency.", 1024)
    ] = None,
    min_precision: Annotated[
        str, _option("--min-precision", "BITS", "Also recommend 8bit or 4bit caches.")
    ] = "16bit",
    write: Annotated[str | None, _option("--write", "FILE", "Save the recommended profile.")] = None,
    chart: Annotated[str | None, _option("--chart", "FILE", "Save the curve, as .svg or .html.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Hold the prediction against a server of its own.")
    ] = False,
    sample: Annotated[int, _option("--sample", "N", "Requests to replay. Default: 500.", 10**6)] = 500,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Size the cache from a trace of requests, or from a running server."""
    from kvserve.cli.compare_output import progress_display
    from kvserve.cli.tune_output import print_tuning
    from kvserve.tune.reading import read_trace
    from kvserve.tune.tuning import tune

    faults = {
        "--min-precision: write 16bit, 8bit or 4bit": min_precision not in _BITS,
        "--replay and --chart need a trace; add --trace FILE": trace is None and (replay or chart),
        "--replay runs on this machine, so it cannot go with --gpu or --engine-version": replay
        and (gpu or engine_version),
        "--chart: name a .svg or .html file": chart and Path(chart).suffix.lower() not in (".svg", ".html"),
        "only one input can be standard input; put the other in a file": source == trace == "-",
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise UsageError(fault)
    if write is not None:
        from kvserve.compare.saving import prepare_profile

        target = prepare_profile(write, "--write", _SIGNATURE)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress_display() as progress:
        if trace is None:
            record, profile = _server(source, shared.changes_from(backend, assignments))
            plan = _plan_in_place_of(record, profile, gpu, engine_version) if profile else None
            tuning = _tune_server(record, plan, _BITS[min_precision])
        else:
            profile = shared.profile_from(source, backend, assignments)
            plan = _plan_beside_servers(profile) if replay else shared.plan_from(profile, gpu, engine_version)
            traffic = read_trace(trace, block_tokens, progress)
            if replay and not traffic.has_prefixes:
                raise UsageError(
                    "--replay needs a trace with hashes or prompts, and this one has only lengths"
                )
            tuning = tune(plan, traffic, clients=clients, least_bits=_BITS[min_precision], progress=progress)
            if replay:
                from kvserve.tune.replay import replay as run_replay

                tuning.replay = run_replay(plan, traffic, sample, clients or tuning.clients or 1, progress)
    notes = []
    if chart and tuning.curve and plan:
        _write_chart(tuning, plan, Path(chart))
    elif chart:
        notes.append(f"There is no curve, so {chart} is not written.")
    if write is not None and tuning.recommended:
        from kvserve.compare.saving import write_profile

        chosen = tuning.recommended.plan
        notes += write_profile(chosen.profile, chosen.backend, target, (_SIGNATURE, tuning.advice))
    elif write is not None:
        notes.append(f"Nothing is recommended, so {write} is not written.")
    print_json(tuning.as_json()) if as_json else print_tuning(tuning, plan, is_measured=trace is None)
    for note in notes:
        print(wrap(note, "warning: ", "  "), file=sys.stderr)
    if (chart and not tuning.curve) or (write is not None and not tuning.recommended):
        raise typer.Exit(ExitCode.CANNOT_TELL)


def _server(source: str, changes: dict[str, object]) -> "tuple[Record, Profile | None]":
    """A server by its name, or by its profile's file."""
    from kvserve.profile.loading import load_profile
    from kvserve.runstate.record import find_record
    from kvserve.supervise.started import started_profile

    try:
        record = find_record(load_profile(source).name if os.path.isfile(source) else source)  # noqa: PTH113 (never raises)
    except UsageError as error:
        raise UsageError(f"{error}. To tune a profile, add --trace FILE") from None
    profile = load_profile(source) if os.path.isfile(source) else started_profile(record.name)  # noqa: PTH113
    return record, profile and profile.with_changes({"backend": record.backend or "auto"} | changes)


def _plan_in_place_of(record: "Record", profile: "Profile", gpu: str | None, release: str | None) -> "Plan":
    from kvserve.planning.api import plan_with
    from kvserve.planning.facts import Gatherer
    from kvserve.planning.running import as_if_stopped

    own = round(record.metrics.get("gpu_memory_bytes") or 0)
    machine = as_if_stopped(Gatherer(gpu).machine, [record.name], estimate_bytes=own)
    return plan_with(profile, Gatherer(machine, release))


def _plan_beside_servers(profile: "Profile") -> "Plan":
    """A replay starts a server, so it needs the real machine, with all that runs on it."""
    from kvserve.planning.api import plan_with
    from kvserve.planning.facts import Gatherer

    return plan_with(profile, Gatherer())


def _tune_server(record: "Record", plan: "Plan | None", least_bits: int) -> "Tuning":
    from kvserve.tune.live import observe
    from kvserve.tune.tuning import Tuning, tune

    traffic, measured = observe(record)
    if plan:
        return tune(plan, traffic, least_bits=least_bits, measured=measured)
    note = "This server's profile is not known. For candidates, name its file in place of the server."
    return Tuning(record.backend or "", traffic, measured, notes=[*traffic.notes, note])


def _write_chart(tuning: "Tuning", plan: "Plan", path: Path) -> None:
    from kvserve.export.chart import chart_page
    from kvserve.tune.chart import TITLE, as_svg

    assert tuning.curve
    subtitle = (
        f"{plan.profile.name} on {plan.backend.title}, for a context of {plan.settings.context:,} tokens"
    )
    svg = as_svg(tuning.curve, printable(subtitle))
    shared.write_file(path, chart_page(svg, TITLE) if path.suffix.lower() == ".html" else svg)
