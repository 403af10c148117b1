"""`kvserve check`."""

import sys
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_json
from kvserve.cli.summary import print_plan
from kvserve.core.errors import ExitCode, UsageError
from kvserve.core.names import parse_precision

if TYPE_CHECKING:
    from kvserve.planning.plan import Plan

_GATE = {"yes": ExitCode.OK, "no": ExitCode.NO, "unknown": ExitCode.CANNOT_TELL}


def run(
    profiles: Annotated[
        list[str] | None, typer.Argument(metavar="[PROFILE]...", help=shared.SUBJECT_HELP)
    ] = None,
    require: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Exit 0 if this cache type works, 1 if not, and 5 if unknown."),
    ] = None,
    together: Annotated[
        bool, typer.Option("--together", help="The profiles share a machine, and start in this order.")
    ] = False,
    upgrade: Annotated[
        str | None, typer.Option(metavar="RELEASE", help="Say what changes on 0.35.0, or on vllm@0.35.0.")
    ] = None,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    ask: shared.AskOption = None,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Say whether profiles or models work, or which cache types do."""
    try:
        required = parse_precision(require) if require is not None else None
    except ValueError as error:
        raise UsageError(f"--require: {error}") from None
    changes = shared.changes_from(backend, assignments)
    if not profiles:
        given = {"--ask": ask, "--together": together, "--upgrade": upgrade is not None}
        if option := next((name for name, is_given in given.items() if is_given), None):
            raise UsageError(f"{option} needs a profile or a model, as in kvserve check my.yaml {option}")
        from kvserve.cli.machine_report import report_machine

        raise typer.Exit(_GATE[report_machine(changes, gpu, engine_version, required, as_json=as_json)])
    if required:
        # Last, since it undoes an earlier k or v.
        changes.pop("kv_cache.precision", None)
        changes["kv_cache.precision"] = required

    uses_answers = ask is not False

    @cache
    def planner(subject: str) -> "Callable[..., Plan]":
        return shared.planner_for(
            subject, changes, gpu, engine_version, uses_answers=uses_answers, heeds_target=True
        )

    def plan_of(subject: str, *stopping: str) -> "Plan":
        from kvserve.planning.facts import Gatherer

        plan, release = planner(subject)(*stopping), engine_version
        if release and len(profiles) > 1:
            from kvserve.planning.fleet.upgrade import is_for_another_engine, on_release

            if is_for_another_engine(plan):
                plan, release = on_release(plan, None, uses_answers=uses_answers), None
        if not ask:
            return plan
        from kvserve.asking.questions import asked

        return asked(plan, Gatherer(plan.facts.machine, release), lambda step: print(step, file=sys.stderr))

    def exit_code(plan: "Plan") -> ExitCode:
        if not shared.passes(plan, strict=strict):
            return ExitCode.NO
        if not required:
            return ExitCode.OK
        from kvserve.planning.support import support_in

        return _GATE[support_in(plan).verdict]

    if len(profiles) > 1 or together or upgrade is not None:
        from kvserve.cli import fleet
        from kvserve.planning.facts import Gatherer

        _ = Gatherer(gpu or "none", engine_version).machine  # a bad option is not each profile's fault
        entries = fleet.check_each(profiles, plan_of, upgrade=upgrade, share=together)
        raise typer.Exit(fleet.report(entries, exit_code, as_json=as_json, as_list=together))
    plan = plan_of(profiles[0])
    if as_json:
        print_json(plan.as_json())
    else:
        print_plan(plan, sys.stdout)
    raise typer.Exit(exit_code(plan))
