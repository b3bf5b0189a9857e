"""Score a checkpoint."""

import argparse

import fw
from fw.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_saved_run(parser)
    parser.add_argument("--data", metavar="NAME", help="a key under the run's data")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_task(parser)
    options.add_device(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from tabulate import tabulate

    from fw.core.runs.storage import to_json
    from fw.core.scores import not_finite

    options.load_plugins(arguments)
    scores = fw.evaluate(
        arguments.folder,
        arguments.data,
        stage=arguments.stage,
        checkpoint=arguments.checkpoint,
        device=arguments.device,
        task=arguments.task,
        precision=arguments.precision,
    )
    rows = [(name, str(round(value, 4))) for name, value in scores.items()]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    print(to_json(scores) if arguments.json else table)
    if names := not_finite(scores):
        raise FloatingPointError(f"these scores are not finite: {', '.join(names)}.")
