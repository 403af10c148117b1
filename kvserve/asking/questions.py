"""From plans to questions, and from the engine's outcomes to the plan that rests on them."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from kvserve.asking.process import Runner
from kvserve.backends.contract.asking import Asker, Outcome, ProbeError, Question, Refusal, asker_for
from kvserve.backends.contract.monitor import new_monitor
from kvserve.core.errors import ModelError
from kvserve.core.evidence import Kind
from kvserve.core.secrets import Mask, secrets_of
from kvserve.fetch.weights import Report, fetch_metadata
from kvserve.planning import answers
from kvserve.planning.api import plan_with
from kvserve.planning.facts import Gatherer
from kvserve.planning.plan import Plan
from kvserve.supervise.secrets import environment_for

_MOST_ROUNDS = 4
_LONGEST_QUOTE = 600


def asked(plan: Plan, gatherer: Gatherer, report: Report) -> Plan:
    """An answer can change the context or the choice of engine, and then that is asked in turn."""
    for _ in range(_MOST_ROUNDS):
        backend, asker = plan.backend, asker_for(plan.backend.name)
        obstacle = answers.obstacle_to_asking(backend, plan.facts, plan.decision)
        if obstacle or not asker:
            return _unanswered(plan, obstacle)
        report(f"Asking {backend.title} {plan.facts.engine.release}")
        (outcome,) = put([plan], asker, report)
        plan = replanned(plan, outcome, gatherer)
        if isinstance(outcome, ProbeError):
            return _unanswered(plan, _quoted(plan, str(outcome)))
        answer = plan.decision.request.answer
        is_final = isinstance(outcome, Refusal) or (answer and asker.covers(answer, plan.decision))
        if plan.backend is backend and is_final:
            break
    return plan


def put(plans: Sequence[Plan], asker: Asker, report: Report) -> list[Outcome]:
    """The plans are for one installed engine, and share the variables of the first."""
    engine, options = plans[0].facts.installed, plans[0].decision.options
    assert engine
    try:
        with tempfile.TemporaryDirectory(prefix="kvserve-ask-", ignore_cleanup_errors=True) as folder:
            scratch = Path(folder)
            local = [fetch_metadata(plan, scratch, report) for plan in plans]
            questions = [Question(each.decision, each.launch, each.decision.request.answer) for each in local]
            # A probe serves nobody, so it needs no API key.
            environment = environment_for(replace(local[0].launch, env_from={}), scratch)
            seconds = min(asker.seconds, options.health.startup_timeout) * len(plans)
            return asker.ask(engine, questions, Runner(environment, seconds), scratch)
    except (ProbeError, ModelError, OSError) as error:
        return [ProbeError(str(error))] * len(plans)


def replanned(plan: Plan, outcome: Outcome, gatherer: Gatherer) -> Plan:
    _keep(plan, outcome)
    gatherer.learn(plan.facts.evidence)
    return plan_with(plan.profile, gatherer)


def _keep(plan: Plan, outcome: Outcome) -> None:
    evidence, settings = plan.facts.evidence, plan.facts.digest(plan.decision.options)
    # A failure is kept only so that `up` does not wait for it again at each start.
    evidence.keep(Kind.FAILURE, settings, isinstance(outcome, ProbeError) or None)
    if isinstance(outcome, Refusal):
        monitor = new_monitor(plan.backend.name)
        for line in outcome.words.splitlines():
            monitor.read(line)
        known = monitor.diagnosis()
        refusal = {"words": _quoted(plan, outcome.words), "fix": known and known.fix}
        evidence.keep(Kind.REFUSAL, settings, refusal | {"context": plan.settings.context})
    elif not isinstance(outcome, ProbeError):
        evidence.keep(Kind.REFUSAL, settings, None)
        evidence.keep(Kind.ANSWER, settings, asdict(outcome))


def _quoted(plan: Plan, words: str) -> str:
    mask = Mask(secrets_of([plan.launch.argv, environment_for(replace(plan.launch, env_from={}))]))
    text = " ".join("".join(c if c.isprintable() else " " for c in mask.text(words)).split())
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]} ..."


def _unanswered(plan: Plan, reason: str | None) -> Plan:
    message = f"{plan.backend.title} could not be asked: {reason}".rstrip(".")
    return plan.with_findings([answers.ASK_FAILED.found(f"{message}.")])
