"""Run an experiment. The same command resumes it."""

import argparse
from pathlib import Path

from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment(parser)
    parser.add_argument("--logdir", type=Path, required=True, metavar="DIR", help="holds the runs")
    parser.add_argument("--name", help="the run's folder in DIR; default: the file's stem")
    parser.add_argument(
        "--redo", metavar="STAGE", help="set this stage and later ones aside, and run them again"
    )


def run(arguments: argparse.Namespace) -> None:
    experiment = options.load_experiment(arguments, arguments.name)
    finished = experiment.train(arguments.logdir, arguments.redo)
    print(f"The run is in {finished.path}")
