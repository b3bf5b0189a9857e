"""Runs fw and a peer in turn on the same work, each in its own process, and prints a table.

    FW_DATA=... python -m tools.bench [CASE ...]

Run it on an idle machine.
"""

import argparse
import sys

from tools.bench.cases import CASES, compare, do_job, table
from tools.bench.workload import Workload


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        do_job(arguments.job)
        return 0
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}; choose from {', '.join(CASES)}")
    rows = [compare(name, Workload(), arguments.repeats) for name in arguments.cases or CASES]
    print(table(rows))
    return int(any("FAILED" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
