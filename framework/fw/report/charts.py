"""Line charts as SVG, so that the page needs no script and no plotting library."""

import math
from collections.abc import Sequence
from html import escape
from statistics import fmean

import attrs

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 345, 10, 185
_MOST_POINTS = 300


@attrs.frozen
class Line:
    name: str
    colour: str
    points: Sequence[tuple[float, float]]


def colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360} 60% 42%)"


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _ticks(values: Sequence[float], smallest_step: float = 0) -> list[float]:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    if math.isclose(low, high):
        margin = max(abs(low) / 10, smallest_step) or 1
        low, high = low - margin, high + margin
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * n for n in (1, 2, 5, 10) if unit * n * 5.001 >= high - low)
    step = max(step, smallest_step)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def chart(title: str, lines: Sequence[Line]) -> str:
    lines = [attrs.evolve(line, points=_thinned(line.points)) for line in lines]
    across = _ticks([0, *(x for line in lines for x, _ in line.points)], smallest_step=1)
    up = _ticks([y for line in lines for _, y in line.points])

    def place(value: float, ticks: list[float], start: int, end: int) -> float:
        return round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    parts = []
    for tick in up:
        y = place(tick, up, _BOTTOM, _TOP)
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick:.6g}</text>')
    for tick in across:
        x = place(tick, across, _LEFT, _RIGHT)
        parts.append(f'<text x="{x}" y="{_BOTTOM + 17}" text-anchor="middle">{tick:.0f}</text>')
    for line in lines:
        spots = [
            f"{place(x, across, _LEFT, _RIGHT)} {place(y, up, _BOTTOM, _TOP)}"
            for x, y in line.points
        ]
        width = 1.5 if spots[1:] else 6  # a single point is a dot
        parts.append(
            f'<path class="line" stroke="{line.colour}" stroke-width="{width}" '
            f'd="M{"L".join(spots)}h0"><title>{escape(line.name)}</title></path>'
        )
    picture = f'<svg viewBox="0 0 370 210" role="img">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{picture}</figure>"
