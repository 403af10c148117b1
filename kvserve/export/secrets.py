"""Keep the secrets that a profile spells out from reaching an export."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from kvserve.backends.contract.commandline import command_line
from kvserve.core.findings import Finding
from kvserve.core.launch import Launch
from kvserve.core.secrets import Mask, secrets_of
from kvserve.export import findings
from kvserve.planning.passed_args import args_key
from kvserve.planning.plan import Plan

HUB_TOKEN = "HF_TOKEN"


def by_reference(launch: Launch) -> Launch:
    """The launch, with secret variables taken from where it runs."""
    secret = {name: name for name in _secret_variables(launch)}
    plain = {name: value for name, value in launch.env.items() if name not in {*secret, *launch.env_from}}
    return replace(launch, env=plain, env_from={**secret, **launch.env_from})


def words_by_reference(words: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """A command in which a shell fills in the secret words, and the variables that it reads them from."""
    references = _references(words)
    if not references:
        return tuple(words), {}
    script = list(map(shlex.quote, words))
    for at, (start, variable) in references.items():
        script[at] = f'{start}"${{{variable}:?}}"'
    variables = {variable: variable for _, variable in references.values()}
    return ("/bin/sh", "-c", f'exec {" ".join(script)} "$@"', "sh"), variables


def review_secrets(plan: Plan) -> Iterator[Finding]:
    """For an export that holds the engine's command."""
    if references := _references(plan.launch.argv):
        variables = ", ".join(variable for _, variable in references.values())
        yield findings.SECRET_EXPOSED.found(
            "The engine's command holds a secret, which the process list shows to every user.",
            field=args_key(plan.backend)
            if secrets_of(plan.decision.options.args)
            else f"backends.{plan.backend.name}.command",
            fix=f"Drop it: name the API key's variable in server.api_key_env; {HUB_TOKEN} is passed on. "
            f"Or pass --force, and set {variables} where the export runs.",
            set=_without_secret_flags(plan),
        )
    for name in _secret_variables(plan.launch):
        yield findings.SECRET_REFERENCED.found(
            f"The value of {name} is left out of the export.",
            field=f"backends.{plan.backend.name}.env",
            fix=f"Set {name} where the export runs.",
        )


def _without_secret_flags(plan: Plan) -> dict[str, object] | None:
    """Only for the flags that have another way in. A server must not lose its key."""
    passed, line = plan.decision.request.passed, command_line(plan.backend.name)
    keys, tokens = passed.called(line.key_flag), passed.called("--hf-token")
    if not (keys or tokens):
        return None
    variable = plan.decision.options.server.api_key_env or line.key_variable
    rest = {args_key(plan.backend): passed.words_without(*keys, *tokens)}
    return {**rest, **({"server.api_key_env": variable} if keys else {})}


def _secret_variables(launch: Launch) -> list[str]:
    mask = Mask(secrets_of([launch.argv, launch.env]))
    return [name for name, value in launch.env.items() if secrets_of(value, name) or mask.finds(value)]


def _references(words: Sequence[str]) -> dict[int, tuple[str, str]]:
    """By the place of each secret word: the NAME= that stays of it, and a variable for the rest."""
    references, flag = dict[int, tuple[str, str]](), "argument"
    for at, (word, shown) in enumerate(zip(words, Mask(()).words(words), strict=True)):
        named = re.match(r"[\w.-]+=|--?[A-Za-z][\w.-]*$", shown, re.ASCII)
        start = named[0] if named else ""
        flag = start or flag
        if shown != word:
            stem = "KVSERVE_" + re.sub(r"\W+", "_", flag).strip("_").upper()
            is_taken = any(stem == variable for _, variable in references.values())
            references[at] = start, f"{stem}_{len(references) + 1}" if is_taken else stem
    return references
