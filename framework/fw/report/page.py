"""The report as one HTML file, which loads nothing and runs nothing."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from fw.report import tables
from fw.report.charts import chart, colour
from fw.report.comparison import Comparison
from fw.report.curves import curves
from fw.report.formats import MARK
from fw.report.outputs import confusions, outputs
from fw.report.tables import Group, Table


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
        curves=curves(groups),
        outputs=outputs(groups),
        confusions=list(confusions(groups)),
        chart=chart,
        colour=colour,
    )
