"""List runs with their date, status and score."""

import argparse
from datetime import date
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

from fw.config import UserError, suggest

if TYPE_CHECKING:
    from fw.report.listing import Listed

_STATUSES = ("finished", "running", "interrupted", "failed", "killed", "damaged")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="*", type=Path, metavar="DIR", help="holds the runs; default: runs"
    )
    parser.add_argument(
        "--metric",
        metavar="[STAGE:]SCORE",
        help="the score to show; default: the last stage's first",
    )
    parser.add_argument(
        "--sort",
        choices=["date", "name", "status", "score"],
        default="date",
        help="the newest comes first, or the best score; default: date",
    )
    parser.add_argument(
        "--mode", choices=["min", "max"], help="which is best; default: min for a loss, else max"
    )
    parser.add_argument("--reverse", action="store_true", help="turn the order round")
    parser.add_argument(
        "--status", action="append", choices=_STATUSES, help="only these runs; may be repeated"
    )
    parser.add_argument(
        "--name", metavar="PATTERN", help="only runs whose path has this; may have *"
    )
    parser.add_argument(
        "--since", type=date.fromisoformat, metavar="YYYY-MM-DD", help="only runs begun since then"
    )


def run(arguments: argparse.Namespace) -> None:
    from fw.report import formats
    from fw.report.listing import list_runs
    from fw.report.tables import Score, Table
    from fw.tracking.console import show_messages

    show_messages()
    folders = arguments.folders or [Path("runs")]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(
                f"there is no folder {folder}. Name the one that was given as --logdir."
            )
    found = list_runs(folders)
    names = {name for each in found for name in each.scores}
    if arguments.metric and found and not any(each.score(arguments.metric) for each in found):
        hint = suggest(arguments.metric, sorted(names))
        raise UserError(f'no run has "{arguments.metric}". {hint}', "--metric")
    chosen = [each for each in found if _is_wanted(each, arguments)]
    if not chosen:
        print(f"None of the {len(found)} runs matches." if found else "There are no runs.")
        return
    rows = []
    for each in _sorted(chosen, arguments):
        name, value = each.score(arguments.metric) or ("", None)
        score = str(Score([value] if name else [], 0))
        rows.append([str(each.path), f"{each.started:%Y-%m-%d %H:%M}", each.status, name, score])
    print(formats.plain(Table(["run", "started", "status", "metric", "score"], rows)))


def _is_wanted(run: "Listed", arguments: argparse.Namespace) -> bool:
    if arguments.status and run.status not in arguments.status:
        return False
    if arguments.since and run.started.date() < arguments.since:
        return False
    return not arguments.name or fnmatchcase(str(run.path), f"*{arguments.name}*")


def _sorted(runs: list["Listed"], arguments: argparse.Namespace) -> list["Listed"]:
    from fw.core.scores.direction import is_cost

    if arguments.sort == "date":
        return sorted(runs, key=lambda run: run.started, reverse=not arguments.reverse)
    if arguments.sort == "status":
        return sorted(runs, key=lambda run: run.status, reverse=arguments.reverse)
    if arguments.sort == "name":
        return sorted(runs, key=lambda run: run.path, reverse=arguments.reverse)
    scored, unscored, names = [], [], set()
    for each in runs:
        name, value = each.score(arguments.metric) or ("", None)
        if value is None:
            unscored.append(each)
        else:
            scored.append((value, each))
            names.add(name.partition(":")[2])
    if len(names) > 1:
        problem = f"the runs show different scores: {', '.join(sorted(names))}."
        raise UserError(f"{problem} Choose one with --metric.", "--sort")
    mode = arguments.mode or ("min" if all(map(is_cost, names)) else "max")
    scored.sort(key=lambda pair: pair[0], reverse=(mode == "max") != arguments.reverse)
    return [each for _, each in scored] + unscored
