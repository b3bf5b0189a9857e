"""Line charts as SVG, so that the page needs no script."""

import io
import math
from collections.abc import Sequence
from statistics import fmean

import attrs
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MAX_POINTS = 300
_MAX_VALUE = 1e100
"""Far beyond this, the arithmetic of an axis overflows."""
_STYLE = {
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 8,
    "grid.color": "#e4e4e4",
    "svg.fonttype": "none",
    "svg.hashsalt": "fw",  # so that the same runs give the same page
}


@attrs.frozen
class Line:
    name: str
    colour: str
    points: Sequence[tuple[float, float]]
    deviations: Sequence[float] = ()
    """If there is one for each point, they are drawn as a band around the line."""


def colour(number: int) -> str:
    if number < len(_COLOURS):
        return _COLOURS[number]
    return to_hex(tuple(hsv_to_rgb((number * 137 % 360 / 360, 0.75, 0.67))))


def _thinned(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in group), fmean(y for _, y in group)) for group in groups]


def _draw_band(axes: Axes, line: Line, unit: float, name: str) -> None:
    steps, means = np.array(_thinned([(step, value / unit) for step, value in line.points])).T
    pairs = zip(line.points, line.deviations, strict=True)
    _, spread = np.array(_thinned([(step, each / unit) for (step, _), each in pairs])).T
    # Around a single point, only the outline shows.
    outline = 5 if len(steps) == 1 else 0
    low, high = means - spread, means + spread
    axes.fill_between(steps, low, high, color=line.colour, alpha=0.2, linewidth=outline, gid=name)


def chart(lines: Sequence[Line]) -> Markup:
    """An <svg> element, in which each line shows its name under the pointer."""
    output = io.StringIO()
    largest = max(abs(value) for line in lines for _, value in line.points)
    unit = 10.0 ** int(math.log10(largest)) if largest > _MAX_VALUE else 1
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.9, 2.2))
        figure.subplots_adjust(left=0.16, right=0.95, bottom=0.12, top=0.92)
        axes = figure.subplots()
        for number, line in enumerate(lines):
            points = [(step, value / unit) for step, value in line.points]
            steps, values = zip(*_thinned(points), strict=True)
            marker = "o" if len(steps) == 1 else None
            axes.plot(steps, values, color=line.colour, marker=marker, gid=f"curve-{number}")
            if line.deviations:
                _draw_band(axes, line, unit, f"band-{number}")
        if unit != 1:
            axes.set_ylabel(f"in units of {unit:g}")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(output, format="svg", metadata=metadata)
    svg = "<svg" + output.getvalue().partition("<svg")[2]
    for number, line in enumerate(lines):
        named = Markup('<g class="line"><title>{}</title>').format(line.name)
        svg = svg.replace(f'<g id="curve-{number}">', named)
        svg = svg.replace(f'<g id="band-{number}">', '<g class="band">')
    return Markup(svg)
