"""Show what fw keeps in the user's cache, and prune it."""

import argparse
import time
from collections import defaultdict
from datetime import datetime

from fw.config import UserError, cache_folder

_SECONDS_A_DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prune", action="store_true", help="remove what can be made again here")
    parser.add_argument(
        "--unused-days", type=float, metavar="N", help="only what has not been used for this long"
    )
    parser.add_argument("--downloads", action="store_true", help="prune downloaded files too")


def run(arguments: argparse.Namespace) -> None:
    from rich.filesize import decimal
    from tabulate import tabulate

    from fw.base.cache_entries import Entry, entries

    days = arguments.unused_days or 0
    if not days >= 0:
        raise UserError(f"expected 0 or more; got {days}.", "--unused-days")
    if arguments.downloads and not arguments.prune:
        raise UserError("it says what to prune. Add --prune.", "--downloads")
    cutoff = time.time() - days * _SECONDS_A_DAY
    chosen = [entry for entry in entries() if not days or entry.last_used < cutoff]
    if arguments.prune:
        chosen = [entry for entry in chosen if arguments.downloads or entry.kind != "downloads"]
        removed = [entry for entry in chosen if entry.remove()]
        freed = decimal(sum(entry.bytes for entry in removed))
        print(f"Removed {_count(len(removed))}, {freed}, from {cache_folder()}.")
        if busy := len(chosen) - len(removed):
            print(f"Left {busy} that are being written.")
        return
    # A data set or a download has a row of its own, and small entries share one for their kind.
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in chosen:
        groups[entry.kind, entry.path.name if entry.description else ""].append(entry)
    rows = [
        (
            kind,
            decimal(sum(entry.bytes for entry in group)),
            f"{datetime.fromtimestamp(max(entry.last_used for entry in group)):%Y-%m-%d}",
            group[0].description or _count(len(group)),
        )
        for (kind, _), group in groups.items()
    ]
    if rows:
        print(tabulate(rows, ["kind", "size", "last used", "content"], "plain"))
    print(f"{decimal(sum(entry.bytes for entry in chosen))} in {cache_folder()}")


def _count(entries: int) -> str:
    return "1 entry" if entries == 1 else f"{entries:,} entries"
