"""The curve of hit rate against cache size, as text and as SVG. The sizes are on a log scale."""

import math
from bisect import bisect_left

from kvserve.compare.markup import Markup, element
from kvserve.tune.tuning import Curve

TITLE = "Hit rate by tokens of cache"
_ROWS, _LABEL = 10, 6
_WIDTH, _HEIGHT = 720, 420
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 30, 70, 56
_STYLE = """
text { font: 13px sans-serif; fill: #333 }
.title { font-size: 16px; font-weight: bold }
.grid { stroke: #e2e2e2 }
.ceiling { stroke: #555; stroke-dasharray: 6 4 }
polyline { fill: none; stroke: #1f63b5; stroke-width: 2.5 }
circle { fill: #c2410c }
"""


class _Axes:
    """Both run from 0 to 1."""

    def __init__(self, curve: Curve) -> None:
        sizes = [*curve.points, curve.present[0]]
        self.low, self.high = min(sizes), max(max(sizes), 2 * min(sizes))
        self.top = next(
            (top for top in (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8) if top >= curve.ceiling), 1.0
        )
        self.points = [(self.x(size), rate / self.top) for size, rate in curve.points.items()]

    def x(self, size: int) -> float:
        return math.log(size / self.low) / math.log(self.high / self.low)

    def y_at(self, x: float) -> float:
        after = bisect_left(self.points, (x, 0))
        (x0, y0), (x1, y1) = self.points[max(0, after - 1)], self.points[min(after, len(self.points) - 1)]
        return y0 if x0 == x1 else y0 + (y1 - y0) * (x - x0) / (x1 - x0)

    def ticks(self) -> list[int]:
        leads = (1,) if self.high > 300 * self.low else (1, 2, 5)
        sizes = (lead * 10**power for power in range(13) for lead in leads)
        return [size for size in sizes if self.low <= size <= self.high]


def short(tokens: int) -> str:
    unit, name = next(
        each for each in ((10**9, "G"), (10**6, "M"), (10**3, "k"), (1, "")) if tokens >= each[0]
    )
    return f"{float(f'{tokens / unit:.3g}'):g}{name}"


def _ceiling(curve: Curve) -> str:
    return f"ceiling {curve.ceiling:.1%}"


def _present(curve: Curve) -> str:
    return f"now {curve.present[1]:.1%} at {short(curve.present[0])}"


def as_text(curve: Curve, width: int) -> list[str]:
    axes, columns = _Axes(curve), width - _LABEL - 2
    grid = [[" "] * columns for _ in range(_ROWS + 1)]
    grid[round(curve.ceiling / axes.top * _ROWS)] = ["-"] * columns
    for column in range(columns):
        grid[round(axes.y_at(column / (columns - 1)) * _ROWS)][column] = "*"
    now = round(axes.x(curve.present[0]) * (columns - 1))
    for row in grid:
        row[now] = ":"
    grid[round(curve.present[1] / axes.top * _ROWS)][now] = "O"
    lines = [
        f"{'' if at % 2 else f'{at * axes.top / _ROWS:.0%}':>{_LABEL - 2}} |{''.join(row)}".rstrip()
        for at, row in reversed(list(enumerate(grid)))
    ]
    axis, labels = ["-"] * columns, ""
    for size in axes.ticks():
        column = round(axes.x(size) * (columns - 1))
        start = min(_LABEL + column - len(short(size)) // 2, width - len(short(size)))
        if start > len(labels):
            axis[column], labels = "+", labels.ljust(start) + short(size)
    legend = f"O {_present(curve)}   --- {_ceiling(curve)}"
    return [*lines, " " * (_LABEL - 1) + "+" + "".join(axis), labels, " " * _LABEL + legend]


def as_svg(curve: Curve, subtitle: str) -> str:
    axes = _Axes(curve)

    def x(share: float) -> float:
        return round(_LEFT + share * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(share: float) -> float:
        return round(_HEIGHT - _BOTTOM - share * (_HEIGHT - _TOP - _BOTTOM), 1)

    def text(words: str, at_x: float, at_y: float, anchor: str = "start") -> Markup:
        return element("text", words, x=at_x, y=at_y, text_anchor=anchor)

    marks = [
        element("style", _STYLE),
        element("rect", width=_WIDTH, height=_HEIGHT, fill="white"),
        element("text", TITLE, x=_LEFT, y=24, class_="title"),
        text(subtitle, _LEFT, 43),
        text("Tokens that the cache holds, on the GPU and in host RAM", x(0.5), _HEIGHT - 12, "middle"),
    ]
    for share in (fifth / 5 for fifth in range(6)):
        marks.append(element("line", x1=x(0), x2=x(1), y1=y(share), y2=y(share), class_="grid"))
        marks.append(text(f"{share * axes.top:.0%}", _LEFT - 8, y(share) + 4, "end"))
    for size in axes.ticks():
        marks.append(element("line", x1=x(axes.x(size)), x2=x(axes.x(size)), y1=y(0), y2=y(1), class_="grid"))
        marks.append(text(short(size), x(axes.x(size)), y(0) + 20, "middle"))
    ceiling, now_x, now_y = y(curve.ceiling / axes.top), axes.x(curve.present[0]), curve.present[1] / axes.top
    marks += [
        element("line", x1=x(0), x2=x(1), y1=ceiling, y2=ceiling, class_="ceiling"),
        text(_ceiling(curve), x(0) + 6, ceiling - 6),
        element("polyline", points=" ".join(f"{x(a)},{y(b)}" for a, b in axes.points)),
        element("circle", cx=x(now_x), cy=y(now_y), r=6),
        # The curve rises, so there is room below it and to the right.
        text(_present(curve), x(min(now_x, 0.78)) + 8, y(now_y) + (22 if now_y > 0.08 else -14)),
    ]
    frame = {"width": _WIDTH, "height": _HEIGHT, "viewBox": f"0 0 {_WIDTH} {_HEIGHT}"}
    return (
        element("svg", marks, xmlns="http://www.w3.org/2000/svg", role="img", aria_label=TITLE, **frame)
        + "\n"
    )
