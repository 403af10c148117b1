"""Keep the secrets that a profile spells out from reaching an export."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvserve.backends.arguments import PassedFlag
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.export import findings
from kvserve.planning.passed_args import args_key
from kvserve.planning.plan import Plan

HUB_TOKEN = "HF_TOKEN"

_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:TOKEN|API_KEY|ACCESS_KEY|SECRET|PASSWORD)$", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"(?:api[-_]key|hf[-_]token|password)$")


def by_reference(launch: Launch) -> Launch:
    """The launch, with secret variables taken from where it runs."""
    secret = {name: name for name, value in launch.env.items() if _is_secret(name, value)}
    plain = {name: value for name, value in launch.env.items() if name not in {*secret, *launch.env_from}}
    return replace(launch, env=plain, env_from={**secret, **launch.env_from})


def review_secrets(plan: Plan) -> Iterator[Finding]:
    """For an export that holds the engine's command."""
    passed = plan.decision.request.passed
    for flag in _secret_flags(plan):
        yield findings.SECRET_EXPOSED.found(
            f"{flag.name} in args would put a secret into the export.",
            field=args_key(plan.backend),
            fix=f"Drop the flag. Name the key's variable in server.api_key_env; {HUB_TOKEN} is passed on.",
            set={args_key(plan.backend): passed.words_without(*_secret_flags(plan))},
        )
    for name, value in plan.decision.options.env.items():
        if _is_secret(name, value):
            yield findings.SECRET_REFERENCED.found(
                f"The value of {name} is left out of the export.",
                field=f"backends.{plan.backend.name}.env",
                fix=f"Set {name} where the export runs.",
            )


def review_quoted_secrets(plan: Plan, quoted: Sequence[str]) -> Iterator[Finding]:
    """For an export that holds the profile's own words."""
    names = [name for name, value in plan.decision.options.env.items() if _is_secret(name, value)]
    for name in [*names, *(flag.words[0].partition("=")[0] for flag in _secret_flags(plan))]:
        if any(name in text for text in quoted):
            yield findings.SECRET_EXPOSED.found(
                f"The value of {name} would stand in the unit, which every user can read.",
                fix="Put the secret into the unit's environment file.",
            )


def _is_secret(name: str, value: str) -> bool:
    # A switch such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1 only sounds like one.
    return bool(_SECRET_VARIABLE.search(name)) and value.lower() not in ("", "0", "1", "true", "false")


def _secret_flags(plan: Plan) -> list[PassedFlag]:
    return [
        flag
        for flag in plan.decision.request.passed
        if flag.values and any(map(_SECRET_FLAG.search, flag.known.names if flag.known else (flag.name,)))
    ]
