"""Run a comparison: the baseline, then its control, then the others, each on a fresh server."""

import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kvserve.backends.contract.sampler import get_sampler
from kvserve.compare import drift, hosting, provenance, recall, saving, speed
from kvserve.compare.client import Client, RequestFailed, transcript
from kvserve.compare.peak import watching_cpu, watching_memory
from kvserve.compare.results import Comparison, NoiseFloor, Outcome
from kvserve.compare.texts import Question
from kvserve.compare.variants import Variant, choose_variants
from kvserve.compare.verdict import judge
from kvserve.compare.workload import Material, make_document, make_material, size_workload
from kvserve.core.findings import Changes
from kvserve.core.secrets import Mask
from kvserve.planning.facts import Gatherer
from kvserve.profile.loading import Profile

Progress = Callable[[str, float], None]
"""Told the step in hand, and the share of the whole that is done."""

_TEMPLATE_TOKENS = 96
_STEPS_OF_A_VARIANT = 3
_SECONDS_BETWEEN_SAVES = 5


@dataclass(frozen=True)
class Asked:
    profiles: Sequence[Profile]
    vary: Sequence[str] = ()
    quick: bool = False
    prompts: Sequence[Question] = ()
    input_lengths: Sequence[int] = ()
    concurrency: Sequence[int] = ()
    max_kl: float | None = None
    command: Sequence[str] = ()


class Session:
    """Making one starts nothing, and raises for whatever is wrong with what was asked."""

    def __init__(self, asked: Asked) -> None:
        gatherer = Gatherer()
        self.variants = choose_variants(asked.profiles, asked.vary, gatherer)
        everything = [variant.plan for variant in self.variants]
        plans = [plan for plan in everything if plan.ok] or everything
        self.workload = size_workload(
            min(plan.settings.context for plan in plans),
            quick=asked.quick,
            on_gpu=all(plan.decision.request.gpus for plan in plans),
            input_lengths=asked.input_lengths,
            concurrency=asked.concurrency,
        )
        mask = Mask(secret for plan in everything for secret in plan.profile.secrets)
        self.comparison = Comparison(
            name=asked.profiles[0].name,
            environment=provenance.describe_environment(
                gatherer.machine, shlex.join(mask.words(asked.command))
            ),
            workload=asdict(self.workload),
            variants=[
                Outcome(label=each.label, changes=mask.tree(each.changes), notes=list(each.notes))
                for each in self.variants
            ],
            max_kl=asked.max_kl,
        )
        self.engine_failed = False
        samplers = [get_sampler(plan.backend.name) for plan in plans]
        self._as_ids = all(sampler.takes_ids for sampler in samplers)
        self._longest_scored = min(
            sampler.longest_scored_prompt or self.workload.context for sampler in samplers
        )
        self._own = list(asked.prompts)
        self._material: Material | None = None
        self._reference: drift.Reference | None = None
        self._progress: Progress = lambda step, share: None
        self._folder = Path()
        self._servers = 0
        self._saved_at = 0.0
        self._done = 0.0

    @property
    def best(self) -> Variant | None:
        return next((variant for variant in self.variants if variant.label == self.comparison.best), None)

    def run(self, folder: Path, progress: Progress) -> None:
        """The results are saved as they come, and at the end however that comes."""
        self._folder, self._progress = folder, progress
        comparison = self.comparison
        try:
            for at, (variant, outcome) in enumerate(zip(self.variants, comparison.variants, strict=True)):
                self._run_variant(variant, outcome)
                if outcome is comparison.reference and self._reference:
                    self._find_floor(variant)
                    self._checkpoint()
                self._done = max(self._done, (at + 1) * _STEPS_OF_A_VARIANT)
            comparison.complete = True
        finally:
            self._checkpoint()

    def _checkpoint(self) -> None:
        judge(self.comparison)
        saving.save(self.comparison, self._folder)
        self._saved_at = time.monotonic()

    def _announce(self, step: str) -> None:
        self._progress(step, min(1, self._done / (len(self.variants) * _STEPS_OF_A_VARIANT + 1)))

    def _advancing(self, step: str, parts: int) -> Callable[[], None]:
        def advance() -> None:
            self._done += 1 / parts
            self._announce(step)

        self._announce(step)
        return advance

    def _run_variant(self, variant: Variant, outcome: Outcome) -> None:
        scoring = _scoring_changes(variant)
        outcome.setup = provenance.describe_setup(variant.plan)
        try:
            with self._serving(variant.label, variant, {}) as host:
                hosting.read_back(host.server, outcome)
                self._note_start(outcome)
                with watching_memory(host, outcome):
                    material = self._material = self._material or self._prepare(host.client)
                    if not scoring:
                        self._measure_drift(host.client, outcome)
                    self._measure_recall(host.client, material, outcome)
                    with watching_cpu(host.server.engine_pid, outcome):
                        self._measure_speed(host.client, material, outcome)
            if scoring:
                self._score_apart(variant, outcome)
            if {"kl", "speed"} <= outcome.unavailable.keys() and not outcome.answers:
                raise RequestFailed(f"Every measure failed: {outcome.unavailable['speed']}")
            outcome.finished = True
        except (hosting.NotServed, RequestFailed) as error:
            self.engine_failed |= not getattr(error, "refused", False)
            outcome.cause = str(error)
        self._checkpoint()

    def _serving(
        self, label: str, variant: Variant, changes: Changes
    ) -> AbstractContextManager[hosting.Host]:
        def report(step: str) -> None:
            # Only fetching the weights is news; the engine's phases are in its log.
            if step.startswith(("Downloading", "Converting")):
                self._announce(f"{label}: {step}")

        self._announce(f"{label}: starting")
        self._servers += 1
        log = saving.log_path(self._folder, self._servers, label)
        return hosting.fresh_server(variant.plan, changes, log, report)

    def _note_start(self, outcome: Outcome) -> None:
        comparison = self.comparison
        outcome.started = True
        if comparison.baseline is None:
            comparison.baseline = outcome.label
            if (first := comparison.variants[0]) is not outcome:
                comparison.notes.append(f"{first.label} did not start, so {outcome.label} is the baseline.")
        self._checkpoint()

    def _prepare(self, client: Client) -> Material:
        room = self.workload.context - _TEMPLATE_TOKENS - recall.own_answer_tokens(self.workload)
        too_long = [question for question in self._own if _length(client, question) > room]
        if too_long:
            self._own = [question for question in self._own if question not in too_long]
            names = ", ".join(question.name for question in too_long[:5]) + ", ..." * (len(too_long) > 5)
            self.comparison.notes.append(f"Left out, as longer than the {room:,} tokens that fit: {names}.")
        return make_material(self.workload, lambda text: len(client.tokenize(text)))

    @contextmanager
    def _measuring(self, name: str, client: Client, outcome: Outcome) -> Iterator[None]:
        """A measure that fails is unavailable. A server that no longer answers ends the variant."""
        try:
            yield
        except RequestFailed as error:
            outcome.unavailable[name] = str(error)
            client.expect_alive()
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._checkpoint()

    def _measure_drift(self, client: Client, outcome: Outcome) -> None:
        advance = self._advancing(
            f"{outcome.label}: token probabilities", drift.prompt_count(self.workload, self._own)
        )
        with self._measuring("kl", client, outcome):
            if outcome is self.comparison.reference:
                self._reference = self._record(client, advance)
                outcome.kl, outcome.top1_agreement = 0.0, 1.0
            elif self._reference:
                drift.measure(client, self._reference, outcome, advance)
            else:
                outcome.unavailable["kl"] = "the baseline gave no log-probabilities"

    def _record(self, client: Client, advance: Callable[[], None]) -> drift.Reference:
        assert self._material
        document = self._material.documents[-1]
        if document.tokens > self._longest_scored:
            document = make_document(
                self._longest_scored, self.workload.needles, lambda text: len(client.tokenize(text))
            )
        own = [question for question in self._own if _length(client, question) <= self._longest_scored]
        return drift.record(client, self.workload, own, document.text, as_ids=self._as_ids, advance=advance)

    def _score_apart(self, variant: Variant, outcome: Outcome) -> None:
        try:
            with self._serving(
                f"{variant.label}, for probabilities", variant, _scoring_changes(variant)
            ) as host:
                outcome.setup = outcome.setup and replace(
                    outcome.setup, scoring_command=provenance.command_of(host.server.plan)
                )
                self._measure_drift(host.client, outcome)
        except hosting.NotServed as error:
            outcome.unavailable["kl"] = str(error)

    def _measure_recall(self, client: Client, material: Material, outcome: Outcome) -> None:
        tasks = list(recall.tasks(self.workload, material, self._own))
        advance = self._advancing(f"{outcome.label}: recall and answers", len(tasks))
        for task in tasks:
            with self._measuring("answers", client, outcome):
                outcome.answers.append(task(client))
            advance()

    def _measure_speed(self, client: Client, material: Material, outcome: Outcome) -> None:
        advance = self._advancing(f"{outcome.label}: speed", speed.wave_count(self.workload))
        with self._measuring("speed", client, outcome):
            speed.measure(client, self.workload, material, outcome, advance)
            if any(load.failed for load in outcome.load):
                client.expect_alive()
            if all(latency.reuse_confirmed is None for latency in outcome.latency):
                outcome.unavailable["cached_tokens"] = "the engine does not count cached tokens"

    def _find_floor(self, baseline: Variant) -> None:
        assert self._reference
        failures, start = [], self._done
        for control in get_sampler(baseline.plan.backend.name).controls(baseline.plan.decision):
            floor, self._done = NoiseFloor(control=control.description), start
            try:
                with self._serving(
                    "noise floor", baseline, {**_scoring_changes(baseline), **control.changes}
                ) as host:
                    floor.command = provenance.command_of(host.server.plan)
                    advance = self._advancing(
                        f"noise floor: {control.description}", len(self._reference.traces)
                    )
                    drift.measure(host.client, self._reference, floor, advance, concurrent=control.concurrent)
            except (hosting.NotServed, RequestFailed) as error:
                failures.append(f"With {control.description}: {error}")
                continue
            if floor.kl:
                self.comparison.noise_floor = floor
                return
            failures.append(f"With {control.description}, nothing changed.")
        self.comparison.noise_floor = NoiseFloor(notes=[" ".join(["No noise floor was found.", *failures])])


def _scoring_changes(variant: Variant) -> Changes:
    return get_sampler(variant.plan.backend.name).scoring_changes(variant.plan.decision)


def _length(client: Client, question: Question) -> int:
    return len(client.tokenize(transcript(question.messages)))
