"""From figures to a verdict for each variant, and a recommendation."""

import math
from statistics import fmean

from kvserve.compare.divergence import interval_over
from kvserve.compare.drift import measured
from kvserve.compare.results import Comparison, Drift, Outcome, Verdict

FEWEST_PROMPTS = 4
FEWEST_POSITIONS = 64
NOISE_FACTOR = 2
"""Two harmless changes to one server gave 0.0014 and 0.0026 (llama-server b9222, SmolLM2-135M)."""
NEGLIGIBLE_KL = 1e-5
"""Below the precision of the log-probabilities themselves."""
DEGRADED_KL = 0.02
"""Above the floor. On that server, 0.029 came with 6.5% more perplexity, and 0.003 with none to be seen."""
COLLAPSE_WINDOW = 32
COLLAPSE_KL = 0.25
_CHANCE = 0.05


def judge(comparison: Comparison) -> None:
    """Fill in all that depends on more than one variant. It may be called again as results come in."""
    baseline = comparison.reference
    for variant in comparison.variants:
        marked = variant.marked()
        variant.recall = fmean(bool(answer.correct) for answer in marked) if marked else None
        if baseline is None or not variant.started:
            variant.reason = variant.cause or "It was not run."
            continue
        if variant.bytes_per_token and baseline.bytes_per_token:
            variant.cache_share = variant.bytes_per_token / baseline.bytes_per_token
        if variant is baseline:
            variant.verdict, variant.reason = Verdict.BASELINE, "The others are measured against it."
            variant.passed = variant.finished
        else:
            _judge(variant, baseline, comparison.noise_floor, comparison.max_kl)
    _recommend(comparison)


def _judge(variant: Outcome, baseline: Outcome, floor: Drift, max_kl: float | None) -> None:
    lost, gained, right = _changed_answers(variant, baseline)
    variant.lost = lost if variant.marked() and baseline.marked() else None
    damage = _collapse(variant, floor)
    if lost > gained and _by_chance(lost, gained) <= _CHANCE:
        damage = f"It missed {lost} of the {right} answers that the baseline got right."
    variant.verdict, variant.reason = (Verdict.DEGRADED, damage) if damage else _by_drift(variant, floor)
    if max_kl is None:
        variant.passed = variant.verdict is Verdict.WITHIN_NOISE
    else:
        variant.passed = not damage and _has_evidence(variant) and (variant.kl or 0) <= max_kl
    variant.passed &= variant.finished


def _has_evidence(drift: Drift) -> bool:
    prompts = sum(bool(measured(prompt)) for prompt in drift.drift_by_prompt)
    return prompts >= FEWEST_PROMPTS and drift.positions >= FEWEST_POSITIONS


def _by_drift(variant: Outcome, floor: Drift) -> tuple[Verdict, str]:
    if variant.kl is None:
        cause = variant.unavailable.get("kl") or variant.cause or "the run ended first"
        return Verdict.UNDECIDED, f"KL could not be measured: {cause.rstrip('.')}."
    if not _has_evidence(variant):
        needed = f"{FEWEST_POSITIONS} over {FEWEST_PROMPTS} prompts"
        return Verdict.UNDECIDED, f"Only {variant.positions} positions could be compared; it takes {needed}."
    if variant.kl <= NEGLIGIBLE_KL:
        return Verdict.WITHIN_NOISE, "Its token probabilities are those of the baseline."
    figure = f"KL {format_kl(variant.kl)}"
    if not floor.kl or floor.kl <= 0:
        if variant.kl_interval and variant.kl_interval[0] >= DEGRADED_KL:
            return Verdict.DEGRADED, f"{figure} is above {DEGRADED_KL}."
        return Verdict.UNDECIDED, f"There is no noise floor to set {figure} against."
    times = variant.kl / floor.kl
    figure += f" is {times:,.{1 if times < 10 else 0}f} times the noise floor"
    excess = variant.kl - floor.kl
    if times <= NOISE_FACTOR and excess < DEGRADED_KL:
        return Verdict.WITHIN_NOISE, f"{figure}."
    if not _surely_above(variant, floor):
        return Verdict.UNDECIDED, f"{figure}, but on too few prompts to rule out chance."
    if excess >= DEGRADED_KL:
        return Verdict.DEGRADED, f"{figure}, and more than {DEGRADED_KL} above it."
    return Verdict.DRIFT, f"{figure}."


def _surely_above(variant: Drift, floor: Drift) -> bool:
    """Prompt by prompt, since a prompt that is touchy for one is touchy for the other."""
    pairs = zip(map(measured, variant.drift_by_prompt), map(measured, floor.drift_by_prompt), strict=True)
    interval = interval_over([[fmean(own) - fmean(noise)] for own, noise in pairs if own and noise])
    return interval is not None and interval[0] > 0


def _collapse(variant: Drift, floor: Drift) -> str | None:
    """A mean over many prompts hides one generation that falls apart late."""
    noise = max((level for prompt in floor.drift_by_prompt for _, level in _stretches(prompt.kl)), default=0)
    for prompt in variant.drift_by_prompt:
        for start, level in _stretches(prompt.kl):
            if level >= max(COLLAPSE_KL, NOISE_FACTOR * noise):
                return f"It falls apart by token {start + COLLAPSE_WINDOW} of '{prompt.name}'."
    return None


def _stretches(values: list[float | None]) -> list[tuple[int, float]]:
    # Capped, so that one wild position is no collapse.
    capped = [min(value or 0, 1) for value in values]
    starts = range(len(capped) - COLLAPSE_WINDOW + 1)
    return [(start, fmean(capped[start : start + COLLAPSE_WINDOW])) for start in starts]


def _changed_answers(variant: Outcome, baseline: Outcome) -> tuple[int, int, int]:
    before = {(each.kind, each.name, each.prompt): each.correct for each in baseline.marked()}
    pairs = [(before.get((each.kind, each.name, each.prompt)), each.correct) for each in variant.marked()]
    return pairs.count((True, False)), pairs.count((False, True)), sum(was is True for was, _ in pairs)


def _by_chance(lost: int, gained: int) -> float:
    """The sign test: how often a fair coin loses at least this many of the answers that changed."""
    changed = lost + gained
    return sum(math.comb(changed, count) for count in range(lost, changed + 1)) / (1 << changed)


def _recommend(comparison: Comparison) -> None:
    baseline = comparison.reference
    comparison.best = None
    if not comparison.complete:
        comparison.recommendation = "None: the comparison did not run to its end."
        return
    passed = [variant for variant in comparison.variants if variant.passed]
    if baseline is None or not passed:
        comparison.recommendation = "None: no variant could be measured."
        return
    best = min(passed, key=_size)
    comparison.best = best.label
    test = "stays within noise" if comparison.max_kl is None else f"meets --max-kl {comparison.max_kl:g}"
    if best is baseline:
        words = f"Keep {best.label}: no smaller cache {test}."
    else:
        share = f", with {best.cache_share:.0%} of the baseline's cache per token" if best.cache_share else ""
        words = f"Use {best.label}: it is the smallest that {test}{share}."
    drifting = [
        each for each in comparison.variants if each.verdict is Verdict.DRIFT and _size(each) < _size(best)
    ]
    if drifting and comparison.max_kl is None:
        nearest = min(drifting, key=lambda variant: variant.kl or 0)
        words += (
            f" If the drift of {nearest.label} is acceptable, --max-kl {_rounded_up(nearest):g} admits it."
        )
    comparison.recommendation = words


def _size(variant: Outcome) -> tuple[float, float]:
    """Per token first: vLLM and SGLang fill the same memory whatever the type. Logs round their sizes."""
    share = round(variant.cache_share, 2) if variant.cache_share else math.inf
    return share, float(f"{variant.kv_bytes:.2g}") if variant.kv_bytes else math.inf


def _rounded_up(variant: Outcome) -> float:
    highest = variant.kl_interval[1] if variant.kl_interval else variant.kl or NEGLIGIBLE_KL
    unit = 10.0 ** math.floor(math.log10(highest))
    return math.ceil(highest / unit) * unit


def format_kl(value: float) -> str:
    """Two significant digits, and no exponent."""
    if value < 5e-7:
        return "0"
    return f"{value:.{min(6, max(2, 1 - math.floor(math.log10(value))))}f}"
