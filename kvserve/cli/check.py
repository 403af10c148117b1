"""`kvserve check`."""

import sys

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_json
from kvserve.cli.summary import print_plan
from kvserve.core.errors import ExitCode


def run(
    profile: shared.ProfileArgument,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Say whether a profile works, before any launch."""
    plan = shared.plan_from(shared.profile_from(profile, backend, assignments), gpu, engine_version)
    if as_json:
        print_json(plan.as_json())
    else:
        print_plan(plan, sys.stdout)
    raise typer.Exit(ExitCode.OK if shared.passes(plan, strict=strict) else ExitCode.NO)
