"""Setting a process up to compute with a saved model, as its run did."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, get_args

from fw.base.errors import suggest
from fw.config import UserError
from fw.core import Model, Run, Runtime
from fw.core.building import building
from fw.core.runs.checkpoints import Choice
from fw.core.runtime.devices import HALF_PRECISIONS, Precision, deterministic_kernels
from fw.experiment.plan import stage_configs
from fw.models import load_model
from fw.models.saved import is_run


@contextmanager
def runtime_of(
    path: str | os.PathLike[str],
    stage: str | None,
    checkpoint: Choice,
    device: str,
    precision: Any = None,
) -> Iterator[Runtime]:
    """`precision` defaults to the run's. An export records none, so there it is `auto`."""
    if precision not in (None, *(known := get_args(Precision))):
        problem = f'unknown precision "{precision}". {suggest(str(precision), known)}'
        raise UserError(problem, "--precision")
    deterministic: object = False
    if is_run(path):
        run = Run(path)
        precision = precision or run.stage(stage, checkpoint).record["settings"]["precision"]
        deterministic = (run.path / "config.json").is_file() and run.config.get("deterministic")
    with deterministic_kernels(bool(deterministic)):
        runtime = Runtime.start(device, precision or "auto")
        with building(half_precision=runtime.precision in HALF_PRECISIONS):
            yield runtime


@contextmanager
def placed_model(
    path: str | os.PathLike[str],
    stage: str | None,
    checkpoint: Choice,
    device: str,
    precision: Precision | None = None,
) -> Iterator[tuple[Model, Runtime]]:
    with runtime_of(path, stage, checkpoint, device, precision) as runtime:
        yield load_model(path, stage, checkpoint).to(runtime.device), runtime


def training_data(
    path: str | os.PathLike[str], stage: str | None, checkpoint: Choice
) -> dict[str, Any]:
    """The config of the data that the model last trained on or, failing that, was scored on."""
    if not is_run(path):
        return {}
    run = Run(path)
    last = run.stage(stage, checkpoint).record["position"]
    stages = [config for _, config in stage_configs(run.config)][: last + 1]
    data = run.config.get("data") or {}
    keys = [
        each.get("data", "train")
        for each in reversed(stages)
        if each.keys() & {"epochs", "max_steps"}
    ]
    configs = (each for each in map(data.get, [*keys, *data]) if isinstance(each, dict))
    config: dict[str, Any] = next(configs, {})
    # Down to the first that reads files, through any that hold others, as `concat` does.
    while inner := [
        each for each in config.get("parts", [config.get("data")]) if isinstance(each, dict)
    ]:
        config = inner[0]
    return config
