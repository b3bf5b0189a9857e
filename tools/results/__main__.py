"""Makes the tables on the methods' pages with `fw sweep` and `fw report`. It resumes.

    python -m tools.results [STUDY ...]            # train, and rewrite the tables in docs/
    python -m tools.results --search [STUDY ...]   # try the settings on validation data

The runs are kept in runs/results/. After changing the code, move that folder away.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from tools.results import pages
from tools.results.studies import STUDIES, Study

ROOT = Path(__file__).parents[2]
EXPERIMENTS, RESULTS = ROOT / "experiments" / "results", ROOT / "runs" / "results"
_SEARCH_SEED = "100"
"""None of the reported ones."""


def _fw(*words: object) -> None:
    command = ["fw", *map(str, words)]
    print("$", *command, flush=True)
    if status := subprocess.run([sys.executable, "-m", *command], check=False).returncode:
        sys.exit(status)


def _prepare(name: str) -> None:
    """Trains a model that several runs share."""
    from tools.results import texts  # here, since it imports torch

    if name.endswith("backbone") and not (tokenizer := RESULTS / "tokenizer").exists():
        texts.train_tokenizer(tokenizer)
    if name == "text_backbone" and not (unpaired := RESULTS / "unpaired.txt").exists():
        texts.write_unpaired_texts(unpaired)
    if not (exported := RESULTS / f"{name}-model").exists():
        _fw("train", "--config", EXPERIMENTS / f"{name}.jsonnet", "--logdir", RESULTS)
        _fw("export", RESULTS / name, "--out", exported)


def _sweep(study: Study, name: str, devices: str, *options: str) -> None:
    config = EXPERIMENTS / f"{study.experiment}.jsonnet"
    where = ["--logdir", RESULTS, "--name", name, "--device", devices]
    _fw("sweep", "--config", config, "--config-args", study.arguments, *where, *options)


def _metrics(study: Study) -> list[str]:
    return [f"--metric={heading}={score}" for heading, score in study.scores.items()]


def _search(name: str, study: Study, devices: str) -> None:
    for methods, axis in study.searches.items():
        axes = [f"--vary=args.method={methods}", f"--vary={axis}", f"--seeds={_SEARCH_SEED}"]
        _sweep(study, f"{name}-search", devices, "--config-args={split: 'val'}", *axes)
    if study.searches:
        _fw("report", RESULTS / f"{name}-search", *_metrics(study))


def _compare(name: str, study: Study, devices: str) -> None:
    methods = ",".join(study.methods)
    _sweep(study, name, devices, f"--vary=args.method={methods}", f"--seeds={study.seeds}")
    reports = []
    for baseline in study.baselines:
        file = RESULTS / f"{name}-against-{baseline}.md"
        outputs = [f"--out={file}", f"--out={file.with_suffix('.html')}"]
        _fw("report", RESULTS / name, f"--baseline=method={baseline}", *_metrics(study), *outputs)
        reports.append(file.read_text(encoding="utf-8"))
    pages.replace_tables(ROOT / "docs" / f"{study.page}.md", name, reports)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=f"default: {' '.join(STUDIES)}")
    parser.add_argument("--search", action="store_true", help="only try the settings")
    parser.add_argument("--device", default="cpu,cpu", help="as for fw sweep; default: cpu,cpu")
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"unknown study {min(unknown)}; choose from {', '.join(STUDIES)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in arguments.studies or STUDIES:
        for shared in STUDIES[name].needs:
            _prepare(shared)
        (_search if arguments.search else _compare)(name, STUDIES[name], arguments.device)


if __name__ == "__main__":
    main()
