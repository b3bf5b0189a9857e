"""The score matrix and the route table as PNG pictures."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fw.config import import_extra

_INCHES_A_CELL = 0.9


def matrix(scores: Mapping[str, Mapping[str, float]]) -> bytes:
    tasks = list(list(scores.values())[-1])
    values = [[row.get(task, math.nan) for task in tasks] for row in scores.values()]
    texts = [["" if math.isnan(value) else f"{value:.1f}" for value in row] for row in values]
    labels = {"xlabel": "score on", "ylabel": "after learning"}
    return _grid(values, texts, tasks, list(scores), labels, cmap="Blues")


def routes(paths: Mapping[str, Sequence[str | None]]) -> bytes:
    """Each module has the name and the colour of the task that made it."""
    tasks = list(paths)
    values = [[tasks.index(n) % 20 if n else math.nan for n in path] for path in paths.values()]
    texts = [[name or "none" for name in path] for path in paths.values()]
    layers = [str(layer) for layer in range(len(values[0]))]
    labels = {"xlabel": "layer", "ylabel": "path of"}
    return _grid(values, texts, layers, tasks, labels, cmap="tab20", vmin=-0.5, vmax=19.5)


def _grid(
    values: Sequence[Sequence[float]],
    texts: Sequence[Sequence[str]],
    columns: Sequence[str],
    rows: Sequence[str],
    labels: Mapping[str, str],
    **colours: Any,
) -> bytes:
    size = (2 + _INCHES_A_CELL * len(columns), 1 + _INCHES_A_CELL * len(rows) / 2)
    figure = import_extra("matplotlib.figure", "continual").Figure(size, layout="constrained")
    axes = figure.subplots()
    axes.imshow(values, aspect="auto", alpha=0.6, **colours)
    axes.set(**labels)
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    for y, row in enumerate(texts):
        for x, text in enumerate(row):
            axes.text(x, y, text, ha="center", va="center", fontsize=9)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    return picture.getvalue()
