"""Keep secrets out of the profile and out of every message."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvserve.backends.arguments import Passed, PassedFlag
from kvserve.backends.recognition import CommandLine, truth
from kvserve.importing.records import Note, info, warning
from kvserve.importing.variables import is_unresolved, shown, variable_in

_SECRET_VARIABLE = re.compile(
    r"(?i)(^|_)(token|secret|pass(word|wd)?|(api)?_?key(s|_id)?|credentials?|auth)$"
)
_SECRET_FLAG = re.compile(
    r"(?i)((api|access|secret)[-_]?keys?|(hf|auth|access|api|hub)[-_]token|password|secret)$"
)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}|\bsk-[\w-]{16,}|://[^/\s:@]*+:[^/\s@]++@"
    r"""|(?i:(?:api_?key|password|secret(?:_key)?|access_key|["'](?:hf_|auth_)?token)["']\s*:\s*["'][^"'])"""
)
_SHORTEST_SOUGHT = 6


@dataclass
class Screened:
    passed: Passed
    env: dict[str, str] = field(default_factory=dict)
    key_variable: str | None = None
    notes: list[Note] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)

    def holds_secret(self, text: str) -> bool:
        return bool(_SECRET_TEXT.search(text)) or text in self.secrets

    def masked(self, text: str) -> str:
        for secret in self.secrets:
            if len(secret) >= _SHORTEST_SOUGHT and not is_unresolved(secret):
                text = text.replace(secret, "***")
        return without_secrets(text)


def without_secrets(text: str) -> str:
    return _SECRET_TEXT.sub("***", text)


def screen(passed: Passed, env: Mapping[str, str], line: CommandLine) -> Screened:
    result = Screened(passed)
    flags = [flag for flag in passed if _is_secret_flag(flag, line)]
    variables = {name: value for name, value in env.items() if _is_secret_variable(name, value, line)}
    values = (*variables.values(), *(value for flag in flags for value in flag.values))
    result.secrets = {value.strip("\"'") for value in values if len(value) >= _SHORTEST_SOUGHT}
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
        if name not in variables and not result.holds_secret(value):
            result.env[name] = value
        elif value and value != key and name != line.key_variable:
            note = info if is_unresolved(value) else warning
            advice = "Set it in the environment of `kvserve up`, which the engine inherits."
            result.notes.append(note(f"{shown(name)} is a secret, and its value is not copied. {advice}"))
    kept = []
    for flag in passed:
        if flag not in flags and not (flag.name and any(map(_SECRET_TEXT.search, flag.words))):
            kept.append(flag)
        elif flag not in keys:
            advice = "Give it through the engine's variable for it, such as HF_TOKEN, or with --set."
            result.notes.append(warning(f"{flag.name} holds a secret, and is left out. {advice}"))
    result.passed = Passed(kept)
    return result


def _is_secret_variable(name: str, value: str, line: CommandLine) -> bool:
    # A switch such as HF_HUB_DISABLE_IMPLICIT_TOKEN=1 only sounds like one.
    return name == line.key_variable or (bool(_SECRET_VARIABLE.search(name)) and truth(value) is None)


def _is_secret_flag(flag: PassedFlag, line: CommandLine) -> bool:
    names = flag.known.names if flag.known else (flag.name,)
    return flag.is_called(line.key_flag) or (bool(flag.values) and any(map(_SECRET_FLAG.search, names)))
