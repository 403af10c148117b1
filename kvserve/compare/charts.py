"""Charts with no script: bars in HTML, which reflow on a narrow screen, and lines in SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kvserve.compare.markup import Markup, element

_WIDTH, _HEIGHT = 440, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 14, 10, 36
_POINTS = 16
_LOWEST_POWER = -6


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    tone: str
    """A class of the page's style sheet, which sets the colour."""
    whisker: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    label: str
    values: Sequence[float | None]
    tone: str


def bar_chart(title: str, bars: Sequence[Bar]) -> Markup | None:
    if not bars:
        return None
    longest = max(max(bar.value, *(bar.whisker or (0,))) for bar in bars) or 1

    def share(value: float) -> str:
        return f"{100 * value / longest:.1f}%"

    cells = []
    for bar in bars:
        marks = [element("i", class_=f"bar {bar.tone}", style=f"width:{share(bar.value)}")]
        if bar.whisker:
            low, high = bar.whisker
            marks.append(element("i", class_="whisker", style=f"left:{share(low)};width:{share(high - low)}"))
        cells += [element("span", bar.label), element("span", marks, class_="track"), element("b", bar.text)]
    return element("figure", element("figcaption", title), element("div", cells, class_="bars"))


def line_chart(title: str, axis: str, series: Sequence[Series]) -> Markup | None:
    """On a log scale, with neighbouring values averaged."""
    length = max((len(each.values) for each in series), default=0)
    lines = [(each, points) for each in series if len(points := _averaged(each.values, length)) > 1]
    if not lines:
        return None
    powers = [power for _, points in lines for _, power in points]
    low = math.floor(min(powers))
    high = max(math.ceil(max(powers)), low + 1)

    def x(position: float) -> float:
        return round(_LEFT + position / length * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(power: float) -> float:
        return round(_TOP + (high - power) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    marks = [element("text", axis, x=x(length / 2), y=_HEIGHT - 3, text_anchor="middle")]
    for power in range(low, high + 1):
        marks.append(element("line", x1=x(0), x2=x(length), y1=y(power), y2=y(power)))
        marks.append(element("text", f"{10.0**power:g}", x=_LEFT - 6, y=y(power) + 4, text_anchor="end"))
    for position in (length * quarter // 4 for quarter in range(5)):
        marks.append(element("text", str(position), x=x(position), y=y(low) + 16, text_anchor="middle"))
    for each, points in lines:
        marks.append(
            element("polyline", class_=each.tone, points=" ".join(f"{x(a)},{y(b)}" for a, b in points))
        )
    drawing = element("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    legend = [element("span", element("i", class_=each.tone), each.label) for each, _ in lines]
    return element("figure", element("figcaption", title), drawing, element("div", legend, class_="legend"))


def _averaged(values: Sequence[float | None], length: int) -> list[tuple[float, float]]:
    size = max(8, math.ceil(length / _POINTS))
    points = []
    for start in range(0, len(values), size):
        group = values[start : start + size]
        if known := [value for value in group if value is not None]:
            points.append((start + len(group) / 2, math.log10(max(fmean(known), 10.0**_LOWEST_POWER))))
    return points
