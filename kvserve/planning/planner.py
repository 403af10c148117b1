"""Profile and facts in, plan out. Pure: the same inputs give the same plan."""

from collections.abc import Callable
from dataclasses import replace

from kvserve.backends.contract.backend import Backend
from kvserve.backends.contract.records import Decision, Request
from kvserve.core.findings import Changes, Finding, Severity
from kvserve.core.memory import Basis
from kvserve.hardware.machine import Machine
from kvserve.planning import answers, builds, devices, fit, general, measurements, placement, unsized
from kvserve.planning.architectures import review_architecture
from kvserve.planning.cache_types import choose_types
from kvserve.planning.companions import review_companions
from kvserve.planning.context import choose_context, longest_context
from kvserve.planning.facts import Facts
from kvserve.planning.offload import choose_offload
from kvserve.planning.ollama import review_ollama
from kvserve.planning.passed_args import CLASH, Absorbed, absorb
from kvserve.planning.passed_paths import review_paths
from kvserve.planning.passed_values import review_values
from kvserve.planning.plan import Plan
from kvserve.planning.resets import with_reset
from kvserve.planning.running import review_running
from kvserve.planning.targets import review_target
from kvserve.planning.workers import review_workers, select_gpus
from kvserve.profile.loading import Profile


def make_plan(profile: Profile, backend: Backend, facts: Facts, *, thorough: bool = True) -> Plan:
    """`thorough` also searches for the longest context, and for changes that would make it fit."""
    absorbed = absorb(backend, facts.engine, profile)
    absorbed.options, machine = devices.apply_variables(absorbed.options, facts.machine)
    request = _request(backend, facts, absorbed, machine)
    (k, v), type_findings = choose_types(backend, request)
    decision, longest, choice_findings = _search(backend, request, k, v, finds_longest=thorough)
    request = replace(request, placement=decision.request.placement)

    def repaired(finding: Finding) -> Finding:
        return replace(finding, set=absorbed.completed(finding.set, backend)) if finding.set else finding

    def replan(changes: Changes) -> Plan:
        changed = profile.with_changes(absorbed.completed(changes, backend))
        return make_plan(changed, backend, facts, thorough=False)

    by_release = [
        *absorbed.findings,
        *type_findings,
        *builds.review_build(backend, request),
        *review_architecture(backend, request),
        *backend.review(decision),
    ]
    by_release += list(review_values(backend, request, by_release))
    if not facts.engine.release_is_known or facts.engine.release < backend.oldest:
        by_release = [_softened(finding) for finding in by_release]
    findings = [
        *general.review_model(backend, facts),
        *review_ollama(request),
        *review_companions(backend, request),
        *review_workers(backend, request),
        *devices.review_devices(backend, request),
        *review_running(machine, profile.name),
        *review_target(profile, request),
        *general.review_options(backend, request),
        *general.review_move(backend, profile),
        *by_release,
        *review_paths(backend, request, facts.absent_paths),
        *unsized.review_unsized(backend, request),
        *choice_findings,
        *fit.review_fit(backend, decision, longest, replan if thorough else None),
        *general.review_quality(decision),
        *general.review_command(backend, facts.engine, absorbed.options),
        *general.review_engine(backend, facts),
        *answers.review_asking(backend, facts, decision, absorbed.options),
    ]
    if request.answer:
        unasked = replace(decision.request, model=facts.loaded_model, answer=None, histories={})
        predicted = decider(backend, unasked, k, v)(decision.settings.context)
        findings = answers.without_settled(backend, request.answer, findings)
        findings += answers.review_differences(backend, decision, predicted)
    findings = measurements.without_settled(backend, decision, findings)
    doubted = unsized.doubted_codes(backend, request)
    findings = [_softened(finding) if finding.code in doubted else finding for finding in findings]
    if thorough:
        findings = [with_reset(finding, profile, backend, request.passed, replan) for finding in findings]
    plan = Plan(profile, backend, facts, decision, (), longest).with_findings(map(repaired, findings))
    return plan.with_weights_at(str(facts.conversion.target)) if facts.conversion else plan


def _request(backend: Backend, facts: Facts, absorbed: Absorbed, machine: Machine) -> Request:
    workers = backend.workers(absorbed.options, absorbed.passed)
    gpus = select_gpus(backend, absorbed.options, workers, machine)
    answer = answers.recall_answer(backend, facts, absorbed.options)
    return Request(
        options=absorbed.options,
        passed=absorbed.passed,
        engine=facts.engine,
        model=answer.describe(facts.loaded_model) if answer else facts.loaded_model,
        source=facts.model.source,
        machine=machine,
        gpus=builds.usable_gpus(backend, facts.engine, gpus),
        environment=facts.environment,
        unsized=unsized.find_unsized(backend, absorbed.others, answer),
        workers=workers,
        answer=answer,
        histories=measurements.recall_histories(facts, absorbed.options),
        companions={
            key: facts.companion(files, prefers_gguf=backend.loads_gguf)
            for key, files in absorbed.options.companions.items()
        },
        passed_adapters=tuple(
            facts.companion(files, prefers_gguf=backend.loads_gguf)
            for files in backend.passed_adapters(absorbed.passed)
        ),
    )


def _search(
    backend: Backend, request: Request, k: str, v: str, *, finds_longest: bool
) -> tuple[Decision, int | None, list[Finding]]:
    """Work out the context, the placement and the offload; and the longest context that would fit."""

    def sized(placed: Request) -> Callable[[int], Decision]:
        return decider(backend, measurements.for_choosing(replace(placed, unsized={})), k, v)

    request = placement.for_context_search(backend, request, sized)
    decide = decider(backend, measurements.for_choosing(request), k, v)
    context, context_findings = choose_context(request, decide, sized(request) if request.unsized else decide)
    request = placement.fastest(backend, request, sized, context)
    placed = decider(backend, request, k, v) if request.placement or request.histories else decide
    decision, offload_findings = choose_offload(measurements.completed(backend, placed(context)))
    decide = placed if request.options.gpu_layers == "auto" else decide
    longest = longest_context(request, decide) if finds_longest else None
    return decision, longest, [*context_findings, *placement.review_placement(request), *offload_findings]


def decider(backend: Backend, request: Request, k: str, v: str) -> Callable[[int], Decision]:
    return measurements.informed(backend, request, lambda each: _predictor(backend, each, k, v))


def _predictor(backend: Backend, request: Request, k: str, v: str) -> Callable[[int], Decision]:
    resolved = backend.resolve(request, k, v)

    def decide(context: int) -> Decision:
        settings = backend.settle(resolved, context)
        memory = backend.memory(resolved, settings)
        memory = replace(memory, basis=Basis.ENGINE) if request.answer else memory
        return Decision(resolved, settings, unsized.with_unsized(backend, request, memory))

    return decide


def _softened(finding: Finding) -> Finding:
    """A rule of another release, or on sizes that a flag changes, is no proof that it fails."""
    is_error = finding.severity is Severity.ERROR and finding.code != CLASH.code
    return finding.doubted() if is_error else finding
