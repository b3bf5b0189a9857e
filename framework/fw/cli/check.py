"""Validate an experiment, read its data, and show a few examples."""

import argparse

from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment(parser)
    parser.add_argument(
        "--step", action="store_true", help="also take one training step, and evaluate once"
    )


def run(arguments: argparse.Namespace) -> None:
    print(options.load_experiment(arguments).check(step=arguments.step))
    print(f"{arguments.config} is ready to train.")
