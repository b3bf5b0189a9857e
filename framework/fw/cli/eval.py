"""Score a checkpoint, an export or a model on the hub."""

import argparse

import fw
from fw.cli import options
from fw.config.jsonnet import evaluate_value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_saved_run(parser)
    parser.add_argument(
        "--data",
        metavar="NAME|FILE|CODE",
        help="a key under the run's data, a file, or a data set in Jsonnet",
    )
    options.add_chat(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options.add_task(parser)
    options.add_device(parser)
    options.add_precision(parser)


def run(arguments: argparse.Namespace) -> None:
    from tabulate import tabulate

    from fw.core.runs.storage import to_json
    from fw.core.scores.direction import not_finite

    options.load_plugins(arguments)
    is_code = (arguments.data or "").lstrip().startswith("{")
    scores = fw.evaluate(
        arguments.folder,
        evaluate_value(arguments.data, "--data") if is_code else arguments.data,
        chat=arguments.chat,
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
