"""Memory against context for each precision, as SVG or as a page."""

import math
from html import escape
from textwrap import wrap

from kvserve.core.memory import Place
from kvserve.core.parts import describe_parts, known_parts
from kvserve.core.units import GIB, format_size, tokens_literal
from kvserve.planning.cache_types import describe_pair
from kvserve.planning.survey import PrecisionOption

_WIDTH, _HEIGHT = 800, 480
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 776, 84, 424
_LINE, _NOTE_LENGTH = 17, 108
_CURVE = 'fill="none" stroke-width="2.5" clip-path="url(#plot)"'
_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")
# On a narrow screen the chart scrolls, since its text would shrink beyond reading.
_PAGE_STYLE = """
body { max-width: 60rem; margin: 2rem auto }
svg { width: 100%; min-width: 36rem; height: auto }
@media (prefers-color-scheme: dark) {
  html { background: #1a1a1a }
  svg { filter: invert(.9) hue-rotate(180deg) }
}
"""


def memory_chart(options: list[PrecisionOption], title: str) -> str | None:
    """None where the memory is unknown."""
    plan = options[0].plan
    limit, budget = plan.decision.request.context_limit, plan.memory.budget_bytes
    reach = max(plan.settings.context, *(option.max_context or 0 for option in options))
    longest = min(limit or 2 * reach, 2 ** math.ceil(math.log2(reach * 1.1)))
    curves = [(option, points) for option in options if (points := option.curve(longest))]
    if not curves:
        return None
    highest = max(point.required for _, points in curves for point in points)
    lowest = min(point.required for _, points in curves for point in points)
    moves_weights = bool(plan.decision.request.placement)
    top = (
        max(min(highest, 1.5 * budget), 1.5 * lowest if lowest > budget else budget) * 1.08
        if budget
        else highest * 1.08
    )
    if moves_weights:
        top = max(top, 1.08 * max(point.on_host for _, points in curves for point in points))

    def x(tokens: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * tokens / longest, 1)

    def y(size: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * size / top, 1)

    parts = [_text(_LEFT, 28, title, 'font-size="16" font-weight="600"')]
    step = _round_step(top / GIB) * GIB
    for size in (step * count for count in range(int(top / step) + 1)):
        parts += [
            _level(y(size), 'stroke="#e4e4e4"'),
            _text(_LEFT - 8, y(size) + 4, f"{size / GIB:g}", 'text-anchor="end"'),
        ]
    for tokens in range(0, longest + 1, max(1, 2 ** math.ceil(math.log2(longest / 8)))):
        parts.append(_text(x(tokens), _BOTTOM + 18, tokens_literal(tokens), 'text-anchor="middle"'))
    requests = f"Context in tokens, with {plan.settings.concurrency} at a time"
    parts += [_text(_WIDTH / 2, _BOTTOM + 42, requests, 'text-anchor="middle"'), _text(24, _TOP - 12, "GiB")]
    for at, (option, points) in enumerate(curves):
        colour, left = _COLOURS[at % len(_COLOURS)], _LEFT + at * 144
        path = " ".join(f"{x(point.context)},{y(point.required)}" for point in points)
        if moves_weights:
            host = " ".join(f"{x(point.context)},{y(point.on_host)}" for point in points)
            parts.append(f'<polyline points="{host}" stroke="{colour}" stroke-dasharray="2 4" {_CURVE}/>')
        parts += [
            f'<polyline points="{path}" stroke="{colour}" {_CURVE}/>',
            f'<rect x="{left}" y="46" width="16" height="4" fill="{colour}"/>',
            _text(left + 22, 52, describe_pair(option.pair)),
        ]
    if budget:
        parts.append(_level(y(budget), 'stroke="#c62828" stroke-width="1.5" stroke-dasharray="6 4"'))
        parts.append(_text(_LEFT + 6, y(budget) - 6, f"limit: {format_size(budget)}", 'fill="#c62828"'))
    notes = [line for note in _notes(options) for line in wrap(note, _NOTE_LENGTH)]
    parts += [_text(_LEFT, _HEIGHT + 12 + at * _LINE, line) for at, line in enumerate(notes)]
    height = _HEIGHT + 8 + len(notes) * _LINE
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'font-family="system-ui, sans-serif" font-size="12" fill="#222"><title>{escape(title)}</title>\n'
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/><clipPath id="plot">'
        f'<rect x="{_LEFT}" y="{_TOP}" width="{_RIGHT - _LEFT}" height="{_BOTTOM - _TOP}"/></clipPath>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


def _notes(options: list[PrecisionOption]) -> list[str]:
    """What is certain, and the parts for the widest precision that fits."""
    option = next((each for each in options if each.plan.memory.fits), options[0])
    memory, request = option.plan.memory, option.plan.decision.request
    where = f"With {describe_pair(option.pair)} at {option.plan.settings.context:,} tokens"
    sure = [f"{each.max_context:,} with {describe_pair(each.pair)}" for each in options if each.max_context]
    notes = [
        "The lines are the likely need."
        + f" The longest context sure to fit: {'; '.join(sure)}." * bool(sure),
        f"{where}: {describe_parts(known_parts(memory, memory.place))}.",
    ]
    if request.gpus and (on_host := known_parts(memory, Place.HOST)):
        notes.append(f"In host RAM: {describe_parts(on_host)}.")
    if request.placement:
        notes.append(
            "Solid lines are the GPU. Dotted lines are host RAM, where weights move as the context grows."
        )
    return notes


def chart_page(svg: str, title: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{escape(title)}</title>\n'
        f"<style>{_PAGE_STYLE}</style>\n<body>\n{svg}</body></html>\n"
    )


def _round_step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / 8))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 8)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(text)}</text>'


def _level(y: float, attributes: str) -> str:
    return f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}" {attributes}/>'
