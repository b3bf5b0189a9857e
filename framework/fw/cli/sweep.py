"""Run an experiment over a grid or a search. The same command resumes it."""

import argparse
import json
from pathlib import Path

from fw.cli import options
from fw.config import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment(parser, device="one worker for each of a list, such as cuda:0,cuda:1")
    parser.set_defaults(trains=True)
    parser.add_argument("--logdir", type=Path, required=True, metavar="DIR", help="holds the sweep")
    parser.add_argument("--name", help="the sweep's folder in DIR; default: the file's stem")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="PATH=A,B",
        help="a path as for --set, or args.KEY for --config-args; in a search also LOW..HIGH[:log]",
    )
    parser.add_argument("--seeds", type=_seeds, default=[], metavar="0,1,2", help="for each point")
    parser.add_argument("--trials", type=int, metavar="N", help="search N points with Optuna")
    parser.add_argument("--metric", metavar="[STAGE:]SCORE", help="what a search optimises")
    parser.add_argument("--mode", choices=["min", "max"], help="default: min, for a loss")
    options.add_resuming(parser)


def run(arguments: argparse.Namespace) -> int:
    from fw.core.runs.run import find_runs
    from fw.report import formats, tables
    from fw.sweep.axes import Axis
    from fw.sweep.sweep import Sweep
    from fw.tracking.console import show_messages

    searching = arguments.trials is not None
    if searching != bool(arguments.metric) or (arguments.mode and not searching):
        raise UserError("a search needs both --trials and --metric, and a grid neither.")
    if searching and arguments.trials < 1:
        raise UserError(f"expected at least 1; got {arguments.trials}.", "--trials")
    show_messages()
    options.load_plugins(arguments)
    sweep = Sweep(
        config=arguments.config,
        path=arguments.logdir.expanduser() / (arguments.name or arguments.config.stem),
        axes=[Axis.parse(text) for text in arguments.vary],
        seeds=arguments.seeds,
        args=arguments.config_args,
        overrides=arguments.set,
        plugins=arguments.plugin,
        redo=arguments.redo,
        accept_changes=arguments.accept_changes,
        devices=arguments.device.split(",") if arguments.device else [None],
    )
    best = None
    if searching:
        best = sweep.search(arguments.trials, arguments.metric, arguments.mode)
    else:
        sweep.grid()
    # A trial that was refused may hold the finished run of an earlier config.
    shown = [p for p in sweep.runs if p not in sweep.failed and (p / "run.json").exists()]
    if shown:
        print(formats.terminal(tables.scores(tables.grouped(find_runs(shown)))))
    if best:
        print("Best:", "  ".join(f"{path}={json.dumps(value)}" for path, value in best.items()))
    print(f"The runs are in {sweep.path}")
    if sweep.failed:
        names = "  ".join(path.name for path in sweep.failed)
        print(f"{len(sweep.failed)} failed, and the same command tries them again: {names}")
        print("To start one afresh, move its folder away.")
    return int(bool(sweep.failed))


def _seeds(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(map(str.isdecimal, words)) or len(set(map(int, words))) < len(words):
        raise argparse.ArgumentTypeError(f'expected different numbers, such as 0,1,2; got "{text}"')
    return list(map(int, words))
