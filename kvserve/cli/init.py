"""`kvserve init`."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_findings, print_json, wrap
from kvserve.cli.summary import describe_gpus, print_plan
from kvserve.core.errors import CheckFailed, ExitCode, UsageError


def run(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A hub id, a folder, repo:quant or a .gguf file.")
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="Write here, and not to standard output."),
    ] = None,
    context: shared.ContextOption = None,
    concurrency: shared.ConcurrencyOption = None,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Write the best profile for a model on this hardware."""
    from kvserve.importing.secrets import without_secrets
    from kvserve.planning.facts import Gatherer
    from kvserve.planning.suggest import suggest
    from kvserve.planning.targets import gpu_for
    from kvserve.profile.writing import as_typed, profile_text

    if out and os.path.lexists(os.path.expanduser(out)) and not force:  # noqa: PTH111 (never raises)
        raise UsageError(f"{out} exists; name another file, or pass --force to replace it")
    changes = shared.changes_from(backend, assignments, context=context, concurrency=concurrency)
    wishes = shared.model_profile(model, changes)
    gpu = gpu_for(wishes, gpu)
    try:
        suggestion = suggest(wishes, Gatherer(gpu, engine_version))
    except CheckFailed as failure:
        print_findings(failure.findings, sys.stderr)
        raise CheckFailed(failure.findings) if as_json else typer.Exit(ExitCode.NO) from None
    plan = suggestion.plan
    meant_for = f"--gpu {shlex.quote(gpu)}" if gpu else describe_gpus(plan.decision.request.gpus)
    tree, left_out = without_secrets(suggestion.tree, plan.backend)
    if gpu and "target" not in tree:
        tree = {"version": tree["version"], "target": gpu.strip()} | tree
    text = profile_text(as_typed(tree), suggestion.reasons, [f"Meant for: {meant_for}", *left_out])
    for note in left_out:
        print(wrap(note, "warning: ", "  "), file=sys.stderr)
    if out:
        shared.write_file(out, text)
    if as_json:
        print_json(plan.as_json() | {"profile": text})
    elif out:
        print_plan(plan, sys.stdout, name=out.stem)
        print(f"\nWrote {out}. Start it with: kvserve up {shlex.quote(str(out))}")
    else:
        print(text, end="")
        print_findings([found for found in plan.findings if found.severity != "info"], sys.stderr)
    raise typer.Exit(ExitCode.OK if shared.passes(plan, strict=strict) else ExitCode.NO)
