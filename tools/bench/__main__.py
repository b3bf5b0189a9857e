"""Runs fw and its peers in turn on the same work, each in its own process, and prints a table.

    FW_DATA=... python -m tools.bench [CASE ...]

Run it on an idle machine.
"""

import argparse
import sys

from tools.bench.cases import CASES
from tools.bench.comparing import compare, do_job, table
from tools.bench.overheads import MEASURES, measure
from tools.bench.workload import Workload


def main() -> int:
    known = [*CASES, *MEASURES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(known)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        do_job(arguments.job)
        return 0
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"unknown case {min(unknown)}; choose from {', '.join(known)}")
    names, work = arguments.cases or known, Workload()
    rows: list[str] = []
    for name in filter(CASES.__contains__, names):
        rows.append(compare(name, work, arguments.repeats))
        print(table(rows) if len(rows) == 1 else rows[-1], flush=True)
    for name in filter(MEASURES.__contains__, names):
        print(f"\n{measure(name, work, arguments.repeats)}", flush=True)
    return int(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
