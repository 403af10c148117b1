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
_ASSUMPTIONS = {
    "model-shape-used": "model.shape",
    "weights-estimated": "estimated weights",
    "engine-assumed": "an assumed default build",
}
_CHOICES = ("cache-type-chosen", "context-chosen")


def describe_gpus(gpus: "Sequence[Gpu]") -> str:
    names = [gpu.name for gpu in gpus]
    counted = (
        name if names.count(name) == 1 else f"{names.count(name)} x {name}" for name in dict.fromkeys(names)
    )
    return " + ".join(counted) or "the CPU"


def headline(verdict: str, text: str, stream: TextIO | None = None) -> str:
    label = f"{verdict.upper()}: "
    return paint(label, _VERDICTS[verdict][1], stream) + wrap(text, label).removeprefix(label)


def print_plan(plan: "Plan", stream: TextIO, name: str | None = None) -> None:
    """The verdict first, then the settings and memory, then the findings."""
    request = plan.decision.request
    # A profile on standard input has no name of its own.
    subject = name or (request.served_name if plan.profile.name == "default" else plan.profile.name)
    where = f"{plan.backend.title} {plan.facts.engine.release} on {describe_gpus(request.gpus)}"
    print(headline(plan.verdict, f"{subject} {_VERDICTS[plan.verdict][0]} with {where}", stream), file=stream)
    for heading, text in _rows(plan):
        print(wrap(text, f"  {heading:<10} "), file=stream)
    print_other_findings(plan, stream)


def describe_evidence(plan: "Plan") -> str:
    codes = {finding.code for finding in plan.findings}
    assumed = [words for code, words in _ASSUMPTIONS.items() if code in codes]
    return ", ".join([_BASES[plan.memory.basis], *assumed])


def print_other_findings(plan: "Plan", stream: TextIO) -> None:
    """Those that the settings and the evidence above have not told."""
    if others := [each for each in plan.findings if each.code not in (*_ASSUMPTIONS, *_CHOICES)]:
        print(file=stream)
        print_findings(others, stream)


def _context_remark(plan: "Plan") -> str:
    context, longest = plan.settings.context, plan.max_context or 0
    if longest > context:
        return f" (up to {longest:,} would fit)"
    if context == plan.decision.request.context_limit:
        return " (the model's limit)"
    return " (the longest that is sure to fit)" if longest == context else ""


def _rows(plan: "Plan") -> list[tuple[str, str]]:
    settings, memory = plan.settings, plan.memory
    blocks = f", blocks of {settings.block_size}" if settings.block_size else ""
    reuse = "on" if settings.prefix_caching else "off"
    fused = {True: "on", False: "off", None: "left to the engine"}[settings.flash_attention]
    rows = [
        ("cache", f"K {settings.k}, V {settings.v}{blocks}, prefix caching {reuse}"),
        ("attention", settings.attention_backend or f"flash attention {fused}"),
        ("context", f"{settings.concurrency} x {settings.context:,} tokens{_context_remark(plan)}"),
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
    rows.append(("based on", describe_evidence(plan)))
    return rows
