"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.core.engines import BACKENDS
from kvserve.core.errors import UsageError

if TYPE_CHECKING:
    from kvserve.planning.plan import Plan
    from kvserve.profile.loading import Profile

PROFILE_HELP = "A YAML file, the name of a shipped profile, or - for standard input."

ProfileArgument = Annotated[str, typer.Argument(metavar="PROFILE", help=PROFILE_HELP, show_default=False)]
BackendOption = Annotated[
    str | None,
    typer.Option(
        "--backend",
        metavar="NAME",
        help=f"{', '.join(BACKENDS)} or auto.",
        autocompletion=lambda: [*BACKENDS, "auto"],
    ),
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
ContextOption = Annotated[
    str | None, typer.Option("--context", metavar="TOKENS", help="Tokens for one request, such as 32k.")
]
ConcurrencyOption = Annotated[
    str | None,
    typer.Option("--concurrency", metavar="N", help="Full-context requests that must fit at once."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
StrictOption = Annotated[bool, typer.Option("--strict", help="Warnings fail too.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Go on despite errors in the check.")]


def changes_from(backend: str | None, assignments: list[str] | None, **keys: str | None) -> dict[str, object]:
    from kvserve.profile.loading import check_option, parse_assignments

    given = {key: value for key, value in {**keys, "backend": backend}.items() if value is not None}
    for key, value in given.items():
        check_option(key, value)
    return parse_assignments(assignments or ()) | given


def profile_from(source: str, backend: str | None, assignments: list[str] | None) -> "Profile":
    from kvserve.profile.loading import load_profile

    return load_profile(source, changes_from(backend, assignments))


def model_profile(model: str, changes: dict[str, object]) -> "Profile":
    """A profile that holds only a model, as typed on the command line."""
    from kvserve.profile.loading import load_profile

    return load_profile({"model": model}, changes)


def write_file(path: Path, text: str) -> None:
    from kvserve.core.storage import write_atomically

    try:
        write_atomically(path.expanduser(), text)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error


def plan_from(profile: "Profile", gpu: str | None = None, engine_version: str | None = None) -> "Plan":
    from kvserve.planning.api import plan

    return plan(profile, gpu=gpu, engine_version=engine_version)


def passes(plan: "Plan", *, strict: bool) -> bool:
    return plan.ok and not (strict and any(finding.severity == "warning" for finding in plan.findings))
