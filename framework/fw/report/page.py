"""The report as one HTML file, which loads nothing and runs nothing."""

import base64
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from itertools import islice
from pathlib import Path

from fw.core.runs.run import StageFolder
from fw.report import tables
from fw.report.charts import Line, chart, colour
from fw.report.formats import MARK
from fw.report.tables import Group, Score, Table

_SAMPLES, _UNFOLDED = 3, 12
_CURVES = re.compile(r"loss($|/)|/lr($|/)|^train/(?!.*grad_norm)")
"""Losses, rates, and whatever else an algorithm logs."""
_PICTURES = {".png": "png", ".jpg": "jpeg", ".svg": "svg+xml"}
_HEAD = f"""<!doctype html><!-- {MARK} -->
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>fw report</title><style>
body {{ font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1180px; margin: 2em auto;
  padding: 0 1em }}
h2 {{ border-bottom: 1px solid #ccc; margin-top: 1.4em }}
.table {{ overflow-x: auto; margin: .8em 0 }}
table {{ border-collapse: collapse }}
th, td {{ text-align: left; vertical-align: top; padding: .25em .7em; white-space: pre-wrap;
  border-bottom: 1px solid #e4e4e4 }}
td.score {{ white-space: nowrap; font-variant-numeric: tabular-nums }}
figure {{ display: inline-block; width: 380px; max-width: 100%; margin: .5em 10px 0 0;
  vertical-align: top }}
figure.picture {{ width: 570px }}
figcaption {{ font-weight: 600; font-size: 13px }}
img {{ max-width: 100% }}
svg text {{ font-size: 11px; fill: #555 }}
.grid {{ stroke: #e4e4e4 }}
.line {{ fill: none; stroke-linecap: round; stroke-linejoin: round; opacity: .85 }}
.key {{ display: inline-block; margin-right: 1.2em }}
</style><h1>fw report</h1>
"""


def _table(table: Table) -> str:
    def cell(value: str | Score) -> str:
        return f"<td{' class=score' * isinstance(value, Score)}>{escape(str(value))}</td>"

    header = "".join(f"<th>{escape(name)}</th>" for name in table.header)
    rows = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in table.rows)
    return f'<div class="table"><table><tr>{header}</tr>{rows}</table></div>'


def _curves(groups: Sequence[Group]) -> dict[str, dict[str, list[Line]]]:
    """By stage and metric, a line for each run."""
    curves: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(groups):
        for run in group.runs:
            points = defaultdict(list)
            for record in run.metrics:
                for name, value in record.items():
                    if _CURVES.search(name) and isinstance(value, int | float):
                        points[record["stage"], name].append((record["step"], value))
            for (stage, name), own in points.items():
                if own[-1][0]:  # a stage that only evaluates has no curve
                    curves[stage][name].append(Line(run.path.name, colour(number), own))
    return curves


def _own_files(stage: StageFolder, pattern: str) -> list[Path]:
    """A link in someone else's run must not bring one of the reader's files into the page."""
    run = stage.path.parents[1].resolve()
    return sorted(f for f in stage.path.glob(pattern) if f.is_file() and run in f.resolve().parents)


def _samples(stage: StageFolder) -> Iterator[list[str]]:
    files = [*_own_files(stage, "outputs.jsonl"), *_own_files(stage, "predictions/*.jsonl")]
    newest = {file.stem.partition("-step-")[0]: file for file in files}
    for label, file in newest.items():
        with file.open(encoding="utf-8", errors="replace") as lines:
            for line in islice(lines, _SAMPLES):
                try:
                    row = json.loads(line)
                except ValueError:
                    row = {"output": "(this line of the file is damaged)"}
                if isinstance(row, dict) and "output" in row:
                    texts = (str(row.get(key, "")) for key in ("prompt", "output"))
                    yield [label, *(text.replace("\n", "↵") for text in texts)]


def _pictures(name: str, stage: StageFolder) -> Iterator[str]:
    for file in _own_files(stage, "**/*"):
        if kind := _PICTURES.get(file.suffix.lower()):
            caption = escape(f"{name}: {file.name}")
            source = f"data:image/{kind};base64,{base64.b64encode(file.read_bytes()).decode()}"
            image = f'<img alt="{caption}" src="{source}">'
            yield f'<figure class="picture"><figcaption>{caption}</figcaption>{image}</figure>'


def render(groups: Sequence[Group], scores: Table) -> str:
    parts = [_HEAD, "<h2>Scores</h2>", _table(scores)]
    if (differences := tables.differences(groups)).rows:
        count = len(differences.rows)
        fold = f"<details{' open' * (count <= _UNFOLDED)}><summary>{count} in all</summary>"
        parts += ["<h2>Settings that differ</h2>", fold, _table(differences), "</details>"]
    keys = "".join(
        f'<span class="key"><span style="color: {colour(n)}">■</span> {escape(g.name)}</span>'
        for n, g in enumerate(groups)
    )
    for id_, curves in _curves(groups).items():
        parts += [f"<h2>Curves of stage {escape(id_)}</h2>", f"<div>{keys}</div>"]
        parts += [chart(f"{name} by step", lines) for name, lines in curves.items()]
    for id_ in dict.fromkeys(s.id for group in groups for run in group.runs for s in run.stages()):
        own = []
        firsts = [
            (g.runs[0].path.name, s) for g in groups for s in g.runs[0].stages() if s.id == id_
        ]
        if samples := [[name, *row] for name, stage in firsts for row in _samples(stage)]:
            own.append(_table(Table(["run", "from", "prompt", "output"], samples)))
        own += [picture for name, stage in firsts for picture in _pictures(name, stage)]
        parts += [f"<h2>Outputs of stage {escape(id_)}</h2>", *own] if own else []
    return "\n".join([*parts, "</html>\n"])
