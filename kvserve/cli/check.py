"""`kvserve check`."""

import sys
from typing import Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_json
from kvserve.cli.summary import print_plan
from kvserve.core.errors import ExitCode, UsageError
from kvserve.core.names import parse_precision

_GATE = {"yes": ExitCode.OK, "no": ExitCode.NO, "unknown": ExitCode.CANNOT_TELL}


def run(
    profile: Annotated[str | None, typer.Argument(metavar="[PROFILE]", help=shared.SUBJECT_HELP)] = None,
    require: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Exit 0 if this cache type works, 1 if not, and 5 if unknown."),
    ] = None,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    ask: shared.AskOption = None,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Say whether a profile or a model works, or which cache types do."""
    try:
        required = parse_precision(require) if require is not None else None
    except ValueError as error:
        raise UsageError(f"--require: {error}") from None
    if profile is None:
        if ask:
            raise UsageError("--ask needs a profile or a model, whose command it puts to the engine")
        from kvserve.cli.machine_report import report_machine

        changes = shared.changes_from(backend, assignments)
        raise typer.Exit(_GATE[report_machine(changes, gpu, engine_version, required, as_json=as_json)])
    changes = shared.changes_from(backend, assignments)
    if required:
        # Last, since it undoes an earlier k or v.
        changes.pop("kv_cache.precision", None)
        changes["kv_cache.precision"] = required
    plan = shared.planner_for(
        profile, changes, gpu, engine_version, uses_answers=ask is not False, heeds_target=True
    )()
    if ask:
        from kvserve.asking.questions import asked
        from kvserve.planning.facts import Gatherer

        plan = asked(
            plan, Gatherer(plan.facts.machine, engine_version), lambda step: print(step, file=sys.stderr)
        )
    if as_json:
        print_json(plan.as_json())
    else:
        print_plan(plan, sys.stdout)
    if not shared.passes(plan, strict=strict):
        raise typer.Exit(ExitCode.NO)
    if required:
        from kvserve.planning.support import support_in

        raise typer.Exit(_GATE[support_in(plan).verdict])
