"""`kvserve up`."""

import sys

import typer

from kvserve.cli import options as shared
from kvserve.cli.summary import print_plan
from kvserve.core.errors import ExitCode


def run(
    profile: shared.ProfileArgument,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    force: shared.ForceOption = False,
    strict: shared.StrictOption = False,
) -> None:
    """Check a profile, start its server, and keep it running."""
    from kvserve.fetch.weights import fetch_weights
    from kvserve.supervise.foreground import run_until_stopped

    plan = shared.plan_from(shared.profile_from(profile, backend, assignments))
    print_plan(plan, sys.stderr)
    if not (force or shared.passes(plan, strict=strict)):
        raise typer.Exit(ExitCode.NO)
    run_until_stopped(fetch_weights(plan, lambda step: print(step, file=sys.stderr)).launch)
