"""Runs fw and a peer in turn on the same work, each in its own process, and prints a table.

    FW_DATA=... python -m tools.bench [CASE ...]

Run it on an idle machine.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs

from tools.bench import decoding, training
from tools.bench.workload import Workload

Contender = Callable[[Workload, Path], dict[str, float]]


@attrs.frozen
class Case:
    ours: Contender
    theirs: Contender
    peer: str
    result: str
    """What shows that both did the same work."""


CASES = {
    "full": Case(training.with_fw, training.with_transformers, "Trainer", "mean loss"),
    "lora": Case(
        partial(training.with_fw, lora=True),
        partial(training.with_transformers, lora=True),
        "Trainer with peft",
        "mean loss",
    ),
    **{
        name: Case(
            partial(decoding.with_fw, name),
            partial(decoding.with_transformers, name),
            "generate",
            "tokens a prompt",
        )
        for name in decoding.OPTIONS
    },
}


def measure_here(case: str, side: str, work: Workload, out: Path) -> None:
    figures = getattr(CASES[case], side)(work, out.parent)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["gib"] = peak / (2**30 if sys.platform == "darwin" else 2**20)
    out.write_text(json.dumps(figures))


def measure(case: str, side: str, work: Workload) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "figures.json"
        job = json.dumps([case, side, attrs.asdict(work), str(out)])
        command = [sys.executable, "-m", "tools.bench", "--job", job]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{case} ({side}) failed:\n{process.stderr}")
        figures: dict[str, float] = json.loads(out.read_text())
    print(case, side, figures, file=sys.stderr, flush=True)
    return figures


def compare(name: str, work: Workload, repeats: int) -> str:
    rounds = [(measure(name, "ours", work), measure(name, "theirs", work)) for _ in range(repeats)]
    ratios = [theirs["seconds"] / ours["seconds"] for ours, theirs in rounds]

    def both(key: str) -> str:
        medians = (statistics.median(pair[side][key] for pair in rounds) for side in (0, 1))
        return " / ".join(f"{median:.2f}" for median in medians)

    case = CASES[name]
    speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = [
        name,
        case.peer,
        speed,
        both("seconds"),
        both("gib"),
        f"{case.result} {both('result')}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        case, side, work, out = json.loads(arguments.job)
        return measure_here(case, side, Workload(**work), Path(out))
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}; choose from {', '.join(CASES)}")
    rows = [compare(name, Workload(), arguments.repeats) for name in arguments.cases or CASES]
    print("| Case | Peer | Times as fast (range) | Seconds, fw / peer | Peak GiB | Same work |")
    print("|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
