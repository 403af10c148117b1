"""A comparison as tables of text, for the terminal and the page alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvserve.compare.results import Comparison, Drift, Latency, Load, Outcome, Setup, Spread
from kvserve.compare.verdict import format_kl
from kvserve.core.units import format_size

MISSING = "n/a"
FLOOR = "noise floor"

_MEASURES = {
    "kl": "KL",
    "answers": "An answer",
    "speed": "Speed",
    "kv_bytes": "Cache size",
    "peak_memory_bytes": "Peak memory",
    "cached_tokens": "Confirmation of prefix reuse",
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    """Each starts with its label."""


def format_seconds(seconds: float) -> str:
    number, unit = _scale(seconds)
    return f"{number(seconds)} {unit}"


def _scale(seconds: float) -> tuple[Callable[[float], str], str]:
    factor, unit = (1, "s") if seconds >= 1 else (1000, "ms")
    digits = 2 if 1 <= seconds < 10 else 1 if seconds * factor < 10 or 10 <= seconds < 100 else 0
    return (lambda value: f"{value * factor:.{digits}f}"), unit


def _timed(spread: Spread | None) -> str:
    if spread is None:
        return MISSING
    number, unit = _scale(spread.median)
    return f"{number(spread.median)} ±{number((spread.high - spread.low) / 2)} {unit}"


def _rate(spread: Spread | None) -> str:
    return f"{spread.median:,.1f} ±{(spread.high - spread.low) / 2:,.1f}" if spread else MISSING


def _size(size: int | None) -> str:
    return MISSING if size is None else format_size(size)


def _started(comparison: Comparison) -> list[Outcome]:
    return [variant for variant in comparison.variants if variant.started]


def memory_table(comparison: Comparison) -> Table:
    variants = _started(comparison)
    kinds = {variant.peak_memory_kind for variant in variants} - {None}
    peak = "peak RSS" if kinds == {"rss"} else "peak GPU" if kinds == {"gpu"} else "peak memory"
    rows = [
        (
            variant.label,
            f"{variant.setup.k}/{variant.setup.v}" if variant.setup else MISSING,
            "~" * variant.kv_bytes_predicted + _size(variant.kv_bytes),
            f"{variant.capacity_tokens:,}" if variant.capacity_tokens else MISSING,
            f"{variant.cache_share:.0%}" if variant.cache_share else MISSING,
            _size(variant.peak_memory_bytes),
        )
        for variant in variants
    ]
    return Table("Memory", ("K/V", "cache", "tokens", "per token", peak), rows)


def quality_table(comparison: Comparison) -> Table:
    rows = []
    for variant in _started(comparison):
        drift = ("-", "-", "-") if variant is comparison.reference else _drift_cells(variant)
        rows.append((variant.label, *drift, *(_score(variant, kind) for kind in _kinds(comparison))))
    if comparison.noise_floor.kl is not None:
        rows.insert(1, (FLOOR, *_drift_cells(comparison.noise_floor), *("-" for _ in _kinds(comparison))))
    return Table("Quality", ("KL", "95% interval", "top-1", *_kinds(comparison).values()), rows)


def _kinds(comparison: Comparison) -> dict[str, str]:
    has_own = any(variant.marked("prompt") for variant in comparison.variants)
    return {"needle": "needles", "conversation": "facts"} | ({"prompt": "yours"} if has_own else {})


def _drift_cells(drift: Drift) -> tuple[str, str, str]:
    if drift.kl is None:
        return MISSING, MISSING, MISSING
    interval = "-".join(map(format_kl, drift.kl_interval)) if drift.kl_interval else MISSING
    return format_kl(drift.kl), interval, f"{drift.top1_agreement:.1%}"


def _score(variant: Outcome, kind: str) -> str:
    marked = variant.marked(kind)
    return f"{sum(bool(answer.correct) for answer in marked)}/{len(marked)}" if marked else MISSING


def latency_tables(comparison: Comparison) -> list[Table]:
    by_length: dict[int, list[tuple[str, ...]]] = {}
    for variant in _started(comparison):
        for latency in variant.latency:
            by_length.setdefault(latency.input_tokens, []).append((variant.label, *_latency_cells(latency)))
    columns = ("first token", "prefix reused", "gain", "next token", "total")
    return [Table(f"Speed, {length:,} tokens in", columns, rows) for length, rows in by_length.items()]


def _latency_cells(latency: Latency) -> tuple[str, ...]:
    cold, reused = latency.ttft_cold_s, latency.ttft_cached_s
    gain = f"{cold.median / reused.median:.1f}x" if cold and reused else MISSING
    mark = "?" if latency.reuse_confirmed is None and cold and reused else ""
    gain = "no hit" if latency.reuse_confirmed is False else gain + mark
    return _timed(cold), _timed(reused), gain, _timed(latency.inter_token_s), _timed(latency.total_s)


def load_table(comparison: Comparison) -> Table:
    loads = [(variant, load) for variant in _started(comparison) for load in variant.load]
    loads.sort(key=lambda pair: (pair[1].input_tokens, pair[1].concurrency))
    columns = ("tokens in", "at once", "tokens/s out", "first token", "failed")
    return Table("Load", columns, [(variant.label, *_load_cells(load)) for variant, load in loads])


def _load_cells(load: Load) -> tuple[str, ...]:
    sizes = f"{load.input_tokens:,}", str(load.concurrency)
    return *sizes, _rate(load.output_tokens_per_s), _timed(load.ttft_s), f"{load.failed}/{load.requests}"


def verdict_of(variant: Outcome) -> str:
    return variant.verdict.value if variant.started else "did not start" if variant.cause else "not run"


def describe_engine(setup: Setup) -> str:
    fused = {True: "flash attention on", False: "flash attention off", None: ""}[setup.flash_attention]
    parts = (
        f"{setup.backend} {setup.engine_version or '(release unknown)'}",
        setup.attention_backend or fused,
    )
    return ", ".join(filter(None, parts))


def describe_hardware(comparison: Comparison) -> str:
    environment = comparison.environment
    gpus = dict.fromkeys(name for each in comparison.variants if each.setup for name in each.setup.gpus)
    if not gpus:
        return f"CPU only: {environment.cpu}, {environment.cpu_cores} cores"
    software = f", driver {environment.driver}, CUDA {environment.cuda}" if environment.driver else ""
    return " + ".join(gpus) + software


def describe_run(comparison: Comparison) -> list[tuple[str, str]]:
    setups = [variant.setup for variant in _started(comparison) if variant.setup]
    models = (
        f"{each.model} at {each.model_revision[:12]}" if each.model_revision else each.model
        for each in setups
    )
    rows = [
        ("model", "; ".join(dict.fromkeys(models))),
        ("engine", "; ".join(dict.fromkeys(map(describe_engine, setups)))),
        ("hardware", describe_hardware(comparison)),
    ]
    if comparison.noise_floor.control:
        rows.append(("control", f"{comparison.baseline} with {comparison.noise_floor.control}"))
    return [row for row in rows if row[1]]


def remarks(comparison: Comparison) -> list[str]:
    """Each note once, with the variants that it is about."""
    about: dict[str, list[str]] = {}
    for variant in comparison.variants:
        missing = [
            f"{_MEASURES[key]} is unavailable: {why.rstrip('.')}." for key, why in variant.unavailable.items()
        ]
        failed = [f"A request failed: {load.first_failure}" for load in variant.load if load.first_failure][
            :1
        ]
        ended = [f"It did not finish: {variant.cause}"] if variant.started and variant.cause else []
        for note in dict.fromkeys((*variant.notes, *missing, *failed, *ended)):
            about.setdefault(note, []).append(variant.label)
    everyone = len(comparison.variants)
    notes = [
        note if len(labels) == everyone else f"{', '.join(labels)}: {note}" for note, labels in about.items()
    ]
    return [*comparison.notes, *comparison.noise_floor.notes, *notes]
