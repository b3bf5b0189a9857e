"""Compare runs: a table of their scores, and a page with their curves and outputs."""

import argparse
from pathlib import Path

from fw.config import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="RUN", help="a run, or a folder of runs"
    )
    parser.add_argument(
        "--out",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="ending in .html, .md, .tex or .csv; may be repeated",
    )
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="[STAGE:]SCORE",
        help="show only these; may have * and be repeated; HEADING=SCORE names the column",
    )
    parser.add_argument(
        "--baseline",
        metavar="ROW",
        help="add each score's difference from this row, with 95%% intervals",
    )


def run(arguments: argparse.Namespace) -> None:
    from fw.core.runs.run import find_runs
    from fw.report import files, formats, tables
    from fw.report.comparison import compare
    from fw.tracking.console import show_messages

    show_messages()
    writers = {".md": formats.markdown, ".tex": formats.latex, ".csv": formats.comma_separated}
    for file in arguments.out:
        if file.suffix.lower() not in (".html", *writers):
            raise UserError(f"{file} must end in .html, .md, .tex or .csv.", "--out")
        files.check_replaceable(file)
    groups = tables.grouped(find_runs(arguments.folders))
    table = tables.scores(groups, arguments.metric)
    comparison = None
    if arguments.baseline is not None:
        comparison = compare(groups, arguments.baseline, tables.columns(groups, arguments.metric))
    print(formats.terminal(table, comparison))
    for file in arguments.out:
        if write := writers.get(file.suffix.lower()):
            files.write_report(file, write(table, comparison))
        else:
            from fw.report import page  # matplotlib is slow to import

            files.write_report(file, page.render(groups, table, comparison))
        print(f"Wrote {file}")
