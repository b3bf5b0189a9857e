"""The report as one HTML file, which loads nothing and runs nothing."""

import base64
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import jinja2

from fw.core.runs.run import StageFolder
from fw.report import tables
from fw.report.charts import Line, chart, colour
from fw.report.comparison import Comparison
from fw.report.confusion import Confusion
from fw.report.formats import MARK
from fw.report.tables import Group, Table

_SAMPLES = 3
_CURVES = re.compile(
    r"loss($|/)|/(objective|accuracy|f1|few_shot_accuracy)$|/lr($|/)|^train/(?!.*grad_norm)"
)
"""Losses, scores of labels, rates, and whatever else an algorithm logs."""
_PICTURES = {".png": "png", ".jpg": "jpeg", ".svg": "svg+xml"}


def _curves(groups: Sequence[Group]) -> dict[str, dict[str, list[Line]]]:
    """By stage and metric, a line for each run."""
    curves: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(groups):
        for run in group.runs:
            points = defaultdict(list)
            for record in run.metrics:
                for name, value in record.items():
                    is_finite = isinstance(value, int | float) and abs(value) <= sys.float_info.max
                    if _CURVES.search(name) and is_finite:
                        points[record["stage"], name].append((record["step"], value))
            for (stage, name), own in points.items():
                if own[-1][0]:  # a stage that only evaluates has no curve
                    curves[stage][name].append(Line(run.path.name, colour(number), own))
    return curves


def _own_files(stage: StageFolder, pattern: str) -> list[Path]:
    """A link in someone else's run must not bring one of the reader's files into the page."""
    run = stage.path.parents[1].resolve()
    return sorted(f for f in stage.path.glob(pattern) if f.is_file() and run in f.resolve().parents)


def _newest_outputs(stage: StageFolder) -> dict[str, Path]:
    files = [*_own_files(stage, "outputs.jsonl"), *_own_files(stage, "predictions/*.jsonl")]
    return {file.stem.partition("-step-")[0]: file for file in files}


def _confusions(groups: Sequence[Group]) -> Iterator[tuple[str, Confusion]]:
    """Of each group's first run."""
    for run in (group.runs[0] for group in groups):
        for stage in run.stages():
            for label, file in _newest_outputs(stage).items():
                if (confusion := Confusion.read(file)).counts:
                    yield f"{run.path.name}: {label} in stage {stage.id}", confusion


def _samples(stage: StageFolder) -> Iterator[list[str]]:
    for label, file in _newest_outputs(stage).items():
        with file.open(encoding="utf-8", errors="replace") as lines:
            for line in islice(lines, _SAMPLES):
                try:
                    row = json.loads(line)
                except ValueError:
                    row = {"output": "(this line of the file is damaged)"}
                if isinstance(row, dict) and "output" in row:
                    cells = (row.get(key, "") for key in ("prompt", "output"))
                    texts = (
                        " ".join(map(str, c)) if isinstance(c, list) else str(c) for c in cells
                    )
                    yield [label, *(text.replace("\n", "↵") for text in texts)]


def _pictures(run_name: str, stage: StageFolder) -> Iterator[tuple[str, str]]:
    """Each one's caption, and its content as an address."""
    for file in _own_files(stage, "**/*"):
        if kind := _PICTURES.get(file.suffix.lower()):
            content = base64.b64encode(file.read_bytes()).decode()
            yield f"{run_name}: {file.name}", f"data:image/{kind};base64,{content}"


def _outputs(groups: Sequence[Group]) -> dict[str, tuple[Table, list[tuple[str, str]]]]:
    """By stage, the samples and the pictures of each group's first run."""
    samples: dict[str, list[list[str]]] = defaultdict(list)
    pictures: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for run in (group.runs[0] for group in groups):
        for stage in run.stages():
            samples[stage.id] += [[run.path.name, *row] for row in _samples(stage)]
            pictures[stage.id] += _pictures(run.path.name, stage)
    header = ["run", "from", "prompt", "output"]
    return {id_: (Table(header, rows), pictures[id_]) for id_, rows in samples.items()}


def render(groups: Sequence[Group], scores: Table, comparison: Comparison | None = None) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html.jinja").render(
        mark=MARK,
        groups=groups,
        scores=scores,
        comparison=comparison,
        differences=tables.differences(groups),
        curves=_curves(groups),
        outputs=_outputs(groups),
        confusions=list(_confusions(groups)),
        chart=chart,
        colour=colour,
    )
