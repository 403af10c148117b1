"""What the installed engine said of a profile. Where it differs from the formulas, the engine wins."""

from collections.abc import Iterator
from contextlib import suppress

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Answer, Decision, Request
from kvserve.core.evidence import Kind
from kvserve.core.findings import Finding, Rule, Severity
from kvserve.core.memory import Basis
from kvserve.core.plain import from_plain
from kvserve.core.units import format_size
from kvserve.planning import architectures, general, passed_values
from kvserve.planning.facts import Facts
from kvserve.profile.schema import Options

REFUSED = Rule(
    "engine-refuses",
    Severity.ERROR,
    "The installed engine refuses the command",
    "kvserve ran the engine's own start-up checks on the final command, with no weights, and one of them "
    "failed. The refusal is remembered until the profile, the model or the engine changes. `--ask` asks "
    "again, and `--no-ask` leaves it out.",
)
DIFFERS = Rule(
    "engine-differs",
    Severity.INFO,
    "The engine's answer differs from kvserve's rules",
    "The plan uses the engine's answer. A difference is usual on a release that is newer than the rules.",
)
ASK_FAILED = Rule(
    "ask-failed",
    Severity.WARNING,
    "The engine could not be asked",
    "The probe failed, ran out of time or cannot speak for this setup. That says nothing about the "
    "command, so the figures are those of the formulas, and `up` goes on even with `--strict`.",
    unknown=True,
)
ASK_SUGGESTED = Rule(
    "ask-suggested",
    Severity.INFO,
    "The installed engine can say more",
    "`check --ask` puts the final command to the engine, with no weights loaded, and remembers the answer. "
    "`up` does so by itself wherever this finding is given.",
)

SETTLED_BY_THE_ENGINE = (
    general.MODEL_UNKNOWN,
    general.WEIGHTS_ESTIMATED,
    architectures.FALLBACK,
    architectures.UNSUPPORTED,
    passed_values.UNKNOWN_VALUE,
)
_SAME_CACHE = 0.005


def recall_answer(backend: Backend, facts: Facts, options: Options) -> Answer | None:
    """A damaged record is a miss."""
    if stored := facts.recall(Kind.ANSWER, options):
        with suppress(ValueError):
            return from_plain(backend.answer_type, stored)
    return None


def without_settled(backend: Backend, answer: Answer, findings: list[Finding]) -> list[Finding]:
    """The engine took the command, so the doubts and errors that its own checks cover are gone."""
    settled = {rule.code for rule in (*SETTLED_BY_THE_ENGINE, *answer.settles)}
    overruled = [
        DIFFERS.found(f"{backend.title} takes the command, although kvserve's rules say: {finding.message}")
        for finding in findings
        if finding.code in settled and finding.severity is Severity.ERROR
    ]
    return [finding for finding in findings if finding.code not in settled] + overruled


def review_differences(backend: Backend, answered: Decision, predicted: Decision) -> Iterator[Finding]:
    if differing := list(differences(answered, predicted)):
        yield DIFFERS.found(f"{backend.title} gives {'; '.join(differing)}.")


def differences(answered: Decision, predicted: Decision) -> Iterator[str]:
    """Only where the formulas have a figure. Weights differ once they are outside the predicted range."""
    for name in ("attention_backend", "block_size"):
        said, expected = getattr(answered.settings, name), getattr(predicted.settings, name)
        if said and expected and said != expected and predicted.request.model.layers:
            yield f"{said} as the {name.replace('_', ' ')}, not {expected}"
    cache, formula = answered.memory.kv_needed_bytes, predicted.memory.kv_needed_bytes
    if cache and formula and abs(cache / formula - 1) > _SAME_CACHE:
        yield f"{format_size(cache)} of cache for the context, not {format_size(formula)}"
    weights, span = answered.memory.weights, predicted.memory.weights
    if weights and span and (weights.high < span.low * 0.99 or weights.low > span.high * 1.01):
        yield f"{format_size(weights.likely)} of weights, not {format_size(span.likely)}"


def review_asking(backend: Backend, facts: Facts, decision: Decision, options: Options) -> Iterator[Finding]:
    refusal = facts.recall(Kind.REFUSAL, options)
    if isinstance(refusal, dict) and refusal.get("context") == decision.settings.context:
        yield REFUSED.found(
            f"{backend.title} refuses the command: {refusal.get('words')}",
            fix=refusal.get("fix") or "Change the setting that it names; `up --force` starts it anyway.",
        )
    elif decision.memory.basis is Basis.FORMULA and (doubt := _doubt(backend, decision.request)):
        failure = facts.recall(Kind.FAILURE, options)
        if not failure and not obstacle_to_asking(backend, facts, decision):
            yield ASK_SUGGESTED.found(
                f"kvserve has no rules for {doubt}, but the installed {backend.title} can be asked.",
                fix="Run `kvserve check` with --ask.",
            )


def _doubt(backend: Backend, request: Request) -> str | None:
    if not request.model.layers:
        return "this architecture"
    if request.unsized:
        return ", ".join(request.unsized.values())
    return f"release {request.release}" if request.release > backend.newest else None


def obstacle_to_asking(backend: Backend, facts: Facts, decision: Decision) -> str | None:
    if not facts.installed:
        return f"{backend.title} {facts.engine.release} is not installed"
    if not facts.installed.fingerprint:
        return f"{facts.installed.command[0]} hides which build it runs"
    if not facts.model.fingerprint:
        return "the model's own files cannot be read"
    from kvserve.backends.contract.asking import asker_for

    asker = asker_for(backend.name)
    return asker.obstacle(facts.installed, decision) if asker else f"{backend.title} has no way to be asked"
