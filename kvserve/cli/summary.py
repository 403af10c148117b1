"""A plan in a few lines."""

from typing import TYPE_CHECKING, TextIO

from kvserve.cli.output import paint, print_findings, wrap
from kvserve.core.memory import Basis, Place
from kvserve.core.parts import describe_parts, known_parts
from kvserve.core.units import format_size

if TYPE_CHECKING:
    from collections.abc import Sequence

    from kvserve.hardware.machine import Gpu
    from kvserve.planning.plan import Plan

_VERDICTS = {"yes": ("works", "green"), "no": ("will not work", "red"), "unknown": ("may work", "yellow")}
_BASES = {
    Basis.FORMULA: "kvserve's formulas",
    Basis.ENGINE: "the installed engine's own answer",
    Basis.MEASURED: "an earlier start on this machine",
}


def describe_gpus(gpus: "Sequence[Gpu]") -> str:
    names = [gpu.name for gpu in gpus]
    counted = (
        name if names.count(name) == 1 else f"{names.count(name)} x {name}" for name in dict.fromkeys(names)
    )
    return " + ".join(counted) or "the CPU"


def print_plan(plan: "Plan", stream: TextIO, name: str | None = None) -> None:
    """The verdict first, then the settings and memory, then the findings."""
    words, style = _VERDICTS[plan.verdict]
    where = f"{plan.backend.title} {plan.facts.engine.release} on {describe_gpus(plan.decision.request.gpus)}"
    label = f"{plan.verdict.upper()}: "
    headline = wrap(f"{name or plan.profile.name} {words} with {where}", label).removeprefix(label)
    print(paint(label, style, stream) + headline, file=stream)
    for heading, text in _rows(plan):
        print(wrap(text, f"  {heading:<10} "), file=stream)
    if plan.findings:
        print(file=stream)
        print_findings(plan.findings, stream)


def _rows(plan: "Plan") -> list[tuple[str, str]]:
    settings, memory = plan.settings, plan.memory
    blocks = f", blocks of {settings.block_size}" if settings.block_size else ""
    reuse = "on" if settings.prefix_caching else "off"
    fused = {True: "on", False: "off", None: "left to the engine"}[settings.flash_attention]
    longest = f" (up to {plan.max_context:,} would fit)" if (plan.max_context or 0) > settings.context else ""
    rows = [
        ("cache", f"K {settings.k}, V {settings.v}{blocks}, prefix caching {reuse}"),
        ("attention", settings.attention_backend or f"flash attention {fused}"),
        ("context", f"{settings.concurrency} x {settings.context:,} tokens{longest}"),
    ]
    for heading, place in (
        ("memory", memory.place),
        *[("host RAM", Place.HOST)] * (memory.place is Place.GPU),
    ):
        if parts := known_parts(memory, place):
            rows.append((heading, describe_parts(parts)))
    if memory.budget_bytes is not None:
        held = f"; the cache holds {memory.capacity_tokens:,} tokens" if memory.capacity_tokens else ""
        rows.append(("budget", f"{format_size(memory.budget_bytes)}{held}"))
    rows.append(("based on", _BASES[memory.basis]))
    return rows
