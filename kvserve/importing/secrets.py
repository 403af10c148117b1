"""Keep secrets out of the profile and out of every message."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from kvserve.backends.contract.arguments import Passed, PassedFlag
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.commandline import CommandLine, command_line, truth
from kvserve.core.secrets import Mask, is_secret, secrets_of
from kvserve.importing.records import Note, info, warning
from kvserve.importing.variables import is_unresolved, shown, variable_in
from kvserve.profile.loading import Profile, load_profile
from kvserve.profile.schema import ENGINE_KEYS


@dataclass
class Screened:
    passed: Passed
    env: dict[str, str] = field(default_factory=dict)
    key_variable: str | None = None
    notes: list[Note] = field(default_factory=list)
    mask: Mask = field(default_factory=lambda: Mask(()))


def screen(passed: Passed, env: Mapping[str, str], line: CommandLine) -> Screened:
    result = Screened(passed)
    flags = [flag for flag in passed if _is_secret_flag(flag, line)]
    # A placeholder such as <YOUR_TOKEN> counts too: in `env` it would hide the user's real token.
    variables = {
        name: value
        for name, value in env.items()
        if name == line.key_variable or is_secret(name, value.strip("<>"))
    }
    values = (*variables.values(), *(value for flag in flags for value in flag.values))
    secrets = {*(value.strip("\"'") for value in values), *secrets_of([env, passed.words_without()])}
    result.mask = Mask(secret for secret in secrets if not is_unresolved(secret))

    def holds_secret(text: str) -> bool:
        return bool(secrets_of(text)) or result.mask.finds(text)

    key_flag = passed.last(line.key_flag)
    key = key_flag.value if key_flag else env.get(line.key_variable)
    if key:
        holder = next((name for name, value in variables.items() if value == key), line.key_variable)
        result.key_variable = variable_in(key) or holder
        how = "" if variable_in(key) else "The API key is a secret, and is not copied. "
        note = info if variable_in(key) else warning
        result.notes.append(
            note(f"{how}Set {result.key_variable} before `kvserve up`.", "server.api_key_env")
        )
    keys = [flag for flag in flags if flag.is_called(line.key_flag)]
    if len({value for flag in keys for value in flag.values}) > 1:
        result.notes.append(warning("The command has several API keys, and a profile takes one."))
    for name, value in env.items():
        if name not in variables and not (
            holds_secret(value) or (key and value == key and truth(value) is None)
        ):
            result.env[name] = value
        elif value and value != key and name != line.key_variable:
            note = info if is_unresolved(value) else warning
            advice = "Set it in the environment of `kvserve up`, which the engine inherits."
            result.notes.append(note(f"{shown(name)} is a secret, and its value is not copied. {advice}"))
    kept = []
    for flag in passed:
        if flag not in flags and not any(
            map(holds_secret, flag.words) if flag.name else secrets_of(flag.words)
        ):
            kept.append(flag)
        elif flag not in keys:
            advice = "Give it through the engine's variable for it, such as HF_TOKEN, or with --set."
            result.notes.append(warning(f"{flag.name or 'A word'} holds a secret, and is left out. {advice}"))
    result.passed = Passed(kept)
    return result


def _is_secret_flag(flag: PassedFlag, line: CommandLine) -> bool:
    names = flag.known.names if flag.known else (flag.name,)
    is_named = any(is_secret(name, value) for name in names for value in flag.values)
    return is_named or flag.is_called(line.key_flag)


def savable_tree(profile: Profile, backend: Backend) -> tuple[dict[str, Any], list[str]]:
    """What one engine gets of a profile, as `without_secrets` gives it."""
    tree = dict(profile.as_tree(backend.name))
    if own := {key: tree.pop(key) for key in ENGINE_KEYS if key in tree}:
        tree["backends"] = {backend.name: own}
    return without_secrets(tree, backend)


def without_secrets(tree: Mapping[str, Any], backend: Backend) -> tuple[dict[str, Any], list[str]]:
    """A profile that kvserve may write, and what the user must do about each secret that it lacks."""
    own = tree.get("backends", {}).get(backend.name, {})
    if not secrets_of(own):
        return dict(tree), []
    options, grammar = load_profile(tree).options(backend.name), backend.catalogue.any_release()
    command, args = grammar.split(options.command), grammar.split(options.args)
    screened = screen(Passed((*command, *args)), options.env, command_line(backend.name))
    dropped = [flag for flag in (*command, *args) if flag not in screened.passed]
    own = own | {
        "command": command.words_without(*dropped),
        "args": args.words_without(*dropped),
        "env": screened.env,
    }
    plain = {**tree, "backends": {backend.name: {key: value for key, value in own.items() if value}}}
    if screened.key_variable and not options.server.api_key_env:
        plain["server"] = {**tree.get("server", {}), "api_key_env": screened.key_variable}
    return plain, [screened.mask.text(note.message) for note in screened.notes]
