"""`kvserve render`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from kvserve.cli import options as shared
from kvserve.cli.output import print_findings
from kvserve.core.errors import ExitCode, UsageError


class Format(StrEnum):
    SHELL = "shell"
    JSON = "json"
    DOCKER = "docker"
    COMPOSE = "compose"
    K8S = "k8s"
    SYSTEMD = "systemd"


_CONTAINERS = (Format.DOCKER, Format.COMPOSE, Format.K8S)


def run(
    profile: shared.ProfileArgument,
    form: Annotated[
        Format | None,
        typer.Option(
            "--format",
            metavar="FORMAT",
            case_sensitive=False,
            help="shell (the default), json, docker, compose, k8s or systemd.",
        ),
    ] = None,
    backend: shared.BackendOption = None,
    assignments: shared.SetOption = None,
    gpu: shared.GpuOption = None,
    engine_version: shared.EngineVersionOption = None,
    image: Annotated[
        str | None, typer.Option("--image", metavar="IMAGE", help="Use this image, not the official one.")
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(
            "--replicas", metavar="N", min=1, max=10**6, help="Copies of the server, in Kubernetes."
        ),
    ] = None,
    cache_claim: Annotated[
        str | None,
        typer.Option("--cache-claim", metavar="NAME", help="Keep downloads in this Kubernetes volume claim."),
    ] = None,
    node_rank: Annotated[
        int | None, typer.Option("--node-rank", metavar="RANK", help="Which of several machines, from 0.")
    ] = None,
    head: Annotated[
        str | None, typer.Option("--head", metavar="HOST:PORT", help="Where the machines meet, on rank 0.")
    ] = None,
    force: shared.ForceOption = False,
    strict: shared.StrictOption = False,
    as_json: shared.JsonOption = False,
) -> None:
    """Print a profile as the engine's command, a container or a unit."""
    from kvserve.export import formats

    form = form or (Format.JSON if as_json else Format.K8S if replicas or cache_claim else Format.SHELL)
    _refuse_misfits(
        form,
        {
            "--json": (as_json or None, (Format.JSON,)),
            "--image": (image, _CONTAINERS),
            "--replicas": (replicas, (Format.K8S,)),
            "--cache-claim": (cache_claim, (Format.K8S,)),
            "--node-rank": (node_rank, tuple(each for each in Format if each is not Format.K8S)),
        },
    )
    if (node_rank is None) != (head is None):
        raise UsageError("--node-rank and --head go together, as in --node-rank 1 --head node0:29501")
    place = None if node_rank is None or head is None else (node_rank, head)
    loaded = shared.profile_from(profile, backend, assignments)
    if form in _CONTAINERS:
        from kvserve.export.target import plan_target

        target = plan_target(loaded, gpu, engine_version, image)
        if form is Format.K8S:
            export = formats.as_kubernetes(target, replicas or 1, cache_claim)
        else:
            export = formats.as_docker(target, place, compose=form is Format.COMPOSE)
    elif form is Format.SYSTEMD:
        changes = [*(["--backend", backend] if backend else []), *_repeated("--set", assignments or [])]
        switches = [name for name, is_on in (("--force", force), ("--strict", strict)) if is_on]
        export = formats.as_unit(shared.plan_from(loaded, gpu, engine_version), place, changes, switches)
    else:
        plan = shared.plan_from(loaded, gpu, engine_version)
        export = formats.as_command(plan, place, as_json=form is Format.JSON)
    print_findings(export.plan.findings, sys.stderr)
    if not (force or shared.passes(export.plan, strict=strict)):
        raise typer.Exit(ExitCode.NO)
    print(export.write(), end="")


def _refuse_misfits(form: Format, options: dict[str, tuple[object, tuple[Format, ...]]]) -> None:
    for name, (value, forms) in options.items():
        if value is not None and form not in forms:
            raise UsageError(f"{name} does not apply to --format {form}, only to {', '.join(forms)}")


def _repeated(option: str, values: list[str]) -> list[str]:
    return [word for value in values for word in (option, value)]
