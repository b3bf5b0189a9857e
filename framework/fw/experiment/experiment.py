"""The way in from Python: load an experiment, check it, train it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs

from fw.base.errors import refusing_exits
from fw.base.paths import SearchPath
from fw.config import UserError
from fw.config.jsonnet import evaluate_file
from fw.core import Run
from fw.experiment.check.report import check
from fw.experiment.in_memory import as_json
from fw.experiment.plan import Plan, check_run_name
from fw.experiment.runner import Runner
from fw.tracking.console import show_messages


class Experiment:
    """A config in which every stage has been validated. Nothing has been read or downloaded."""

    def __init__(
        self,
        config: Mapping[str, Any],
        name: str = "experiment",
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        """Relative paths are looked for in `folder`, the working directory, then $FW_DATA.

        A list of dicts, a DataFrame or a `datasets.Dataset` may stand for a data set's `path`.
        """
        show_messages()
        check_run_name(name)
        self.name = name
        # Sorted as Jsonnet sorts, so that a dict and a file give the same run.
        self.config: dict[str, Any] = json.loads(json.dumps(as_json(config), sort_keys=True))
        self.plan = Plan(self.config, SearchPath((Path(folder).resolve(),) if folder else ()))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        args: Mapping[str, Any] | str | None = None,
        overrides: Mapping[str, Any] | Sequence[str] = (),
        name: str | None = None,
    ) -> Self:
        """`args` and `overrides` are as --config-args and --set, or the same as dicts."""
        if isinstance(args, Mapping):
            args = json.dumps(as_json(args, "args"))
        if isinstance(overrides, Mapping):
            overrides = [f"{k}={json.dumps(as_json(v, k))}" for k, v in overrides.items()]
        file = Path(path)
        return cls(evaluate_file(file, args, overrides), name or file.stem, file.parent)

    def check(self, examples: int = 3, step: bool = False) -> str:
        """Read the data and set every stage up. Returns counts and a few `examples` of each set.

        With `step`, each trainer also takes one step, and evaluates once.
        """
        with refusing_exits():
            return check(self.plan, examples, step)

    def train(
        self,
        logdir: str | os.PathLike[str],
        redo: str | None = None,
        profile: bool = False,
        accept_changes: bool = False,
    ) -> Run:
        """Run in `logdir/<name>`, or resume there. The other arguments are `fw train`'s flags."""
        if not isinstance(redo, str | None):
            stages = ", ".join(planned.id for planned in self.plan.stages)
            raise UserError(f"give the id of the first stage to do again: {stages}.", "redo")
        path = Path(logdir).expanduser() / self.name
        plan = Plan(self.config, attrs.evolve(self.plan.search, run=path))
        return Runner(plan, path, profile, accept_changes).run(redo)
