"""`kvserve render`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_findings, print_json
from kvserve.core.errors import ExitCode


class Format(StrEnum):
    SHELL = "shell"
    JSON = "json"


def run(
    profile: shared.ProfileArgument,
    form: Annotated[
        Format, typer.Option("--format", case_sensitive=False, help="What to print.")
    ] = Format.SHELL,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    force: shared.ForceOption = False,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Print a profile as the engine's own command."""
    from kvserve.export.shell import shell_script
    from kvserve.planning.plan import SCHEMA_VERSION

    plan = shared.plan_from(shared.profile_from(profile, backend, assignments), gpu, engine_version)
    print_findings(plan.findings, sys.stderr)
    if not (force or shared.passes(plan, strict=strict)):
        raise typer.Exit(ExitCode.NO)
    if as_json or form is Format.JSON:
        print_json({"schema_version": SCHEMA_VERSION, **plan.launch.as_json()})
    else:
        print(shell_script(plan.launch), end="")
