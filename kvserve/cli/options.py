"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kvserve.planning.plan import Plan
    from kvserve.profile.loading import Profile

PROFILE_HELP = "A YAML file, the name of a shipped profile, or - for standard input."

ProfileArgument = Annotated[str, typer.Argument(metavar="PROFILE", help=PROFILE_HELP, show_default=False)]
BackendOption = Annotated[
    str | None,
    typer.Option("--backend", metavar="NAME", help="vllm, sglang, llamacpp, llamacpp-python or auto."),
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one profile key. Repeatable.")
]
GpuOption = Annotated[
    str | None,
    typer.Option(
        "--gpu", metavar="GPU", help="Ask about another machine: rtx4090, 2xh100, sm86:24GiB or none."
    ),
]
EngineVersionOption = Annotated[
    str | None,
    typer.Option("--engine-version", metavar="RELEASE", help="Ask about a release: 0.26.0 or b7700."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
StrictOption = Annotated[bool, typer.Option("--strict", help="Warnings fail too.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Go on despite errors in the check.")]


def changes_from(backend: str | None, assignments: list[str] | None) -> dict[str, object]:
    from kvserve.profile.loading import parse_assignments

    return parse_assignments(assignments or ()) | ({"backend": backend} if backend else {})


def profile_from(source: str, backend: str | None, assignments: list[str] | None) -> "Profile":
    from kvserve.profile.loading import load_profile

    return load_profile(source, changes_from(backend, assignments))


def plan_from(profile: "Profile", gpu: str | None = None, engine_version: str | None = None) -> "Plan":
    from kvserve.planning.api import plan

    return plan(profile, gpu=gpu, engine_version=engine_version)


def passes(plan: "Plan", *, strict: bool) -> bool:
    return plan.ok and not (strict and any(finding.severity == "warning" for finding in plan.findings))
