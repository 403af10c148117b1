"""A last resort for an error that names no change: find the keys of the profile that cause it."""

from collections.abc import Iterator
from dataclasses import replace

from kvserve.backends.contract.arguments import Passed
from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.effects import NO_EFFECT
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.planning.passed_args import args_key
from kvserve.planning.remedies import Replan
from kvserve.profile.loading import Profile
from kvserve.profile.schema import ENGINE_KEYS

_MOST_FLAGS_TRIED = 30
_NEVER_THE_CAUSE = (
    "version",
    "name",
    "backend",
    "model",
    "server",
    "health",
    "restart",
    "command",
    "release",
)


def with_reset(
    finding: Finding, profile: Profile, backend: Backend, passed: Passed, replan: Replan
) -> Finding:
    """The finding, with the fewest keys to reset so that it goes away, if there are any."""
    if finding.severity is not Severity.ERROR or finding.set:
        return finding

    def cures(changes: Changes) -> bool:
        """The error is gone or has a fix now, and no fix would bring it back. A new value must cure all."""
        errors = replan(changes).errors
        if any(changes.values()) and errors:
            return False
        return not any(
            changes.keys() & error.set if error.set else error.code == finding.code for error in errors
        )

    unset: Changes = dict.fromkeys(_keys_set(profile, backend))
    # On some checkpoints it is the default of 16 bits that cannot be had.
    changes = next(filter(cures, (unset, {**unset, "kv_cache.precision": "8bit"})), None)
    if not changes:
        return finding
    for key in list(changes):
        others = {other: value for other, value in changes.items() if other != key}
        changes = others if others and cures(others) else changes
    steps = {
        key: f"leave out {key}" if value is None else f"set {key} to {value}"
        for key, value in changes.items()
    }
    if (args := args_key(backend)) in changes:
        suspects = [flag for flag in passed if backend.effect(flag) != NO_EFFECT][:_MOST_FLAGS_TRIED]
        trials = ((flag, {**changes, args: passed.words_without(flag)}) for flag in suspects)
        if found := next((trial for trial in trials if cures(trial[1])), None):
            flag, changes = found
            steps[args] = f"leave out {flag.name}"
    return replace(finding, fix=f"In the profile, {', and '.join(steps.values())}.", set=changes)


def _keys_set(profile: Profile, backend: Backend) -> Iterator[str]:
    for key, value in profile.as_tree(backend.name).items():
        if key == "kv_cache":
            yield from (f"{key}.{inner}" for inner in value)
        elif key not in _NEVER_THE_CAUSE:
            yield f"backends.{backend.name}.{key}" if key in ENGINE_KEYS else key
