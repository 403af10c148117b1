"""What a comparison found. The fields are the stored format: add to them, and never rename one."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

SCHEMA_VERSION = 1


class Verdict(StrEnum):
    BASELINE = "baseline"
    WITHIN_NOISE = "within noise"
    DRIFT = "measurable drift"
    DEGRADED = "degraded"
    UNDECIDED = "not enough evidence"


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float
    runs: int


@dataclass(frozen=True)
class Latency:
    """One request at a time, at one prompt length."""

    input_tokens: int
    ttft_cold_s: Spread | None
    ttft_cached_s: Spread | None
    inter_token_s: Spread | None
    total_s: Spread | None
    cold_cached_tokens: int | None
    """The most that the engine reused of any fresh prompt."""
    reused_cached_tokens: int | None
    """The least that it reused of any repeated prefix."""
    reuse_confirmed: bool | None


@dataclass(frozen=True)
class Load:
    input_tokens: int
    concurrency: int
    output_tokens_per_s: Spread | None
    ttft_s: Spread | None
    requests: int
    failed: int
    first_failure: str | None


@dataclass(frozen=True)
class PromptDrift:
    name: str
    kl: list[float | None]
    """By generated position; None where the two servers could not be compared."""
    agreed: int


@dataclass(kw_only=True)
class Drift:
    kl: float | None = None
    kl_interval: tuple[float, float] | None = None
    top1_agreement: float | None = None
    top1_interval: tuple[float, float] | None = None
    positions: int = 0
    drift_by_prompt: list[PromptDrift] = field(default_factory=list)


@dataclass(kw_only=True)
class NoiseFloor(Drift):
    control: str | None = None
    command: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Answer:
    kind: str
    """needle, conversation, question or prompt (one of the user's)."""
    name: str
    prompt: str
    text: str
    expected: list[str]
    correct: bool | None


@dataclass(frozen=True)
class Setup:
    backend: str
    engine_version: str | None
    attention_backend: str | None
    flash_attention: bool | None
    k: str
    v: str
    types_verified: bool
    """K and V were read back from the engine; else they are the planned ones."""
    context: int
    model: str
    model_revision: str | None
    gpus: list[str]
    command: str
    scoring_command: str | None = None
    """Where log-probabilities needed a server of their own."""


@dataclass(kw_only=True)
class Outcome(Drift):
    """One variant. None is a figure that was not measured, and `unavailable` says why."""

    label: str
    changes: dict[str, object]
    started: bool = False
    finished: bool = False
    cause: str | None = None
    """Why it did not start, or did not finish."""
    setup: Setup | None = None
    kv_bytes: int | None = None
    kv_bytes_predicted: bool = False
    """The engine gave no size, so this is the plan's."""
    capacity_tokens: int | None = None
    cache_share: float | None = None
    """Bytes per token, as a share of the baseline's."""
    peak_memory_bytes: int | None = None
    peak_memory_kind: str | None = None
    """gpu or rss."""
    ttft_cold_s: float | None = None
    ttft_cached_s: float | None = None
    inter_token_s: float | None = None
    total_s: float | None = None
    """These four are the medians at the longest input length that was answered."""
    latency: list[Latency] = field(default_factory=list)
    load: list[Load] = field(default_factory=list)
    recall: float | None = None
    """The share of needles, conversation facts and expected strings that it got right."""
    lost: int | None = None
    """Of those, how many the baseline got right and it did not."""
    answers: list[Answer] = field(default_factory=list)
    verdict: Verdict = Verdict.UNDECIDED
    reason: str = ""
    passed: bool = False
    unavailable: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def bytes_per_token(self) -> float | None:
        return self.kv_bytes / self.capacity_tokens if self.kv_bytes and self.capacity_tokens else None

    def marked(self, *kinds: str) -> list[Answer]:
        """The answers that are right or wrong, of these kinds or of all."""
        return [
            each for each in self.answers if each.correct is not None and (not kinds or each.kind in kinds)
        ]


@dataclass(frozen=True)
class Environment:
    kvserve_version: str
    command: str
    started_at: str
    system: str
    cpu: str
    cpu_cores: int | None
    gpus: list[dict[str, object]]
    driver: str | None
    cuda: str | None


@dataclass
class Comparison:
    name: str
    environment: Environment
    workload: dict[str, object]
    variants: list[Outcome]
    max_kl: float | None = None
    noise_floor: NoiseFloor = field(default_factory=NoiseFloor)
    complete: bool = False
    baseline: str | None = None
    best: str | None = None
    recommendation: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def reference(self) -> Outcome | None:
        return next((variant for variant in self.variants if variant.label == self.baseline), None)

    @property
    def is_measured(self) -> bool:
        return bool(self.reference and self.reference.finished)

    @property
    def ok(self) -> bool:
        """It ran to the end and measured its baseline; and with a KL limit, every variant met it."""
        gate = self.max_kl is None or all(variant.passed for variant in self.variants)
        return self.complete and self.is_measured and gate

    def as_json(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, "ok": self.ok, **asdict(self)}
