"""Validate an experiment, read its data, and show a few examples."""

import argparse

from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment(parser)


def run(arguments: argparse.Namespace) -> None:
    print(options.load_experiment(arguments).check())
    print(f"{arguments.config} is ready to train.")
