"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvserve.core.engines import BACKENDS
from kvserve.core.errors import CheckFailed, UsageError
from kvserve.core.names import did_you_mean

if TYPE_CHECKING:
    from kvserve.planning.facts import Gatherer
    from kvserve.planning.plan import Plan
    from kvserve.profile.loading import Profile

PROFILE_HELP = "A YAML file, the name of a shipped profile, or - for standard input."
SUBJECT_HELP = f"{PROFILE_HELP} Or a model: a hub id, a folder, a GGUF or ollama:NAME."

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
AskOption = Annotated[
    bool | None,
    typer.Option(
        "--ask/--no-ask",
        help="Put the command to the installed engine, with no weights; or ignore its earlier answer.",
    ),
]
ForceOption = Annotated[bool, typer.Option("--force", help="Go on despite errors in the check.")]


def changes_from(backend: str | None, assignments: list[str] | None, **keys: str | None) -> dict[str, object]:
    from kvserve.profile.loading import check_option, parse_assignments

    given = {key: value for key, value in {**keys, "backend": backend}.items() if value is not None}
    for key, value in given.items():
        check_option(key, value)
    return parse_assignments(assignments or ()) | given


def profile_from(source: str, backend: str | None, assignments: list[str] | None) -> "Profile":
    from kvserve.profile.loading import load_profile

    return with_known_codes(load_profile(source, changes_from(backend, assignments)))


def model_profile(model: str, changes: dict[str, object]) -> "Profile":
    """A profile that holds only a model, as typed on the command line."""
    from kvserve.profile.loading import load_profile

    return with_known_codes(load_profile({"model": model}, changes))


def with_known_codes(profile: "Profile") -> "Profile":
    """Refuses an `accept` that names no rule. The list of rules loads every engine, so only then."""
    for backend in (name for name in BACKENDS if profile.as_tree(name).get("accept")):
        from kvserve.cli.rulebook import rules_by_code

        known = rules_by_code()
        if code := next((code for code in profile.options(backend).accept if code not in known), None):
            message = (
                f"no finding has the code {code}{did_you_mean(code, known)}; `kvserve explain` lists them"
            )
            raise profile.fault("accept", message, backend)
    return profile


def write_file(path: Path, text: str) -> None:
    from kvserve.core.storage import write_atomically

    try:
        write_atomically(path.expanduser(), text)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error


def plan_from(profile: "Profile", gpu: str | None = None, engine_version: str | None = None) -> "Plan":
    return planner_for(profile, {}, gpu, engine_version, heeds_target=True)()


def planner_for(
    subject: "str | Profile",
    changes: dict[str, object],
    gpu: str | None = None,
    engine_version: str | None = None,
    *,
    uses_answers: bool = True,
    heeds_target: bool = False,
) -> "Callable[..., Plan]":
    """Reads a profile or a model's name once. Each call then plans it for the machine as it is by then.

    A call may name running servers that stop first, as the profile's own does.
    """
    from kvserve.planning.api import plan_with
    from kvserve.planning.facts import Gatherer
    from kvserve.planning.running import as_if_stopped
    from kvserve.planning.targets import gpu_for
    from kvserve.profile.layers import looks_like_model
    from kvserve.profile.loading import load_profile, names_profile

    is_profile = True
    if isinstance(subject, str):
        is_profile = names_profile(subject) or not looks_like_model(subject, Path())
        subject = load_profile(subject if is_profile else {"model": subject}, changes)
    profile = with_known_codes(subject)
    gpu = gpu_for(profile, gpu) if heeds_target else gpu
    plan = plan_with if is_profile else _plan_model

    def planned(*stopping: str) -> "Plan":
        gatherer = Gatherer(gpu, engine_version, uses_answers=uses_answers)
        # A profile has its name, but a model gets one only by being planned.
        first = None if is_profile else plan(profile, gatherer)
        name = first.profile.name if first else profile.name
        machine = as_if_stopped(gatherer.machine, (name, *stopping))
        if not machine.stopped:
            return first or plan(profile, gatherer)
        return plan(profile, Gatherer(machine, engine_version, uses_answers=uses_answers))

    return planned


def _plan_model(wishes: "Profile", gatherer: "Gatherer") -> "Plan":
    """With the settings that `init` would write, and named after the model."""
    from kvserve.planning.api import plan_with
    from kvserve.planning.suggest import suggest
    from kvserve.profile.loading import as_name

    try:
        plan = suggest(wishes, gatherer).plan
    except CheckFailed:
        plan = plan_with(wishes, gatherer)
    name = wishes.options().name or as_name(plan.decision.request.served_name.rpartition("/")[2])
    return plan_with(plan.profile.with_changes({"name": name}), gatherer)


def passes(plan: "Plan", *, strict: bool, accepted: tuple[str, ...] = ()) -> bool:
    warnings = {each.code for each in plan.findings if each.severity == "warning" and not each.accepted}
    return plan.ok and not (strict and warnings.difference(accepted))
