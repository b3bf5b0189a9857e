"""Run an experiment. The same command resumes it."""

import argparse
import gc
import json
import os
from collections import defaultdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from fw.base.process import launched_ranks
from fw.cli import options
from fw.cli.allocator import keep_freed_memory
from fw.config import UserError

if TYPE_CHECKING:
    from fw.core import Run

_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_experiment(parser)
    parser.set_defaults(trains=True)
    parser.add_argument("--logdir", type=Path, required=True, metavar="DIR", help="holds the runs")
    parser.add_argument("--name", help="the run's folder in DIR; default: the file's stem")
    parser.add_argument("--nproc", type=int, default=1, metavar="N", help="ranks on this machine")
    options.add_resuming(parser)
    parser.add_argument(
        "--profile", action="store_true", help="trace a few steps, and show where their time goes"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.nproc < 1:
        raise UserError(f"expected at least 1; got {arguments.nproc}.", "--nproc")
    if arguments.profile:  # or torch's profiler announces each of its starts and stops
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    experiment = options.load_experiment(arguments, arguments.name)
    if arguments.nproc > 1 and launched_ranks() == 1:
        from fw.core.runtime.launch import launch

        return launch(arguments.nproc, "fw", arguments.words)
    keep_freed_memory(experiment.config.get("device", "auto"))
    if arguments.is_command:
        # All is imported now. Collecting among the libraries' objects would add a second at exit.
        gc.freeze()
    finished = experiment.train(
        arguments.logdir, arguments.redo, arguments.profile, arguments.accept_changes
    )
    print(f"The run is in {finished.path}")
    _show_outputs(finished)
    return 0


def _show_outputs(run: "Run") -> None:
    """The first few prompts that stages generated from, with each stage's output."""
    from fw.stages.generate import OUTPUTS

    outputs: dict[str, dict[str, str]] = defaultdict(dict)
    for stage in run.stages():
        if (stage.path / OUTPUTS).is_file():
            with (stage.path / OUTPUTS).open(encoding="utf-8") as file:
                for row in map(json.loads, islice(file, _SHOWN)):
                    outputs[row["prompt"]].setdefault(stage.id, row["output"])
    for prompt, by_stage in outputs.items():
        print(f"\n{_one_line(prompt)}")
        for stage_id, output in by_stage.items():
            print(f"  {stage_id:>{max(map(len, by_stage))}}: {_one_line(output)}")


def _one_line(text: str) -> str:
    line = text.strip(" ").replace("\n", "\\n")
    return line if len(line) <= 160 else f"{line[:156]} ..."
