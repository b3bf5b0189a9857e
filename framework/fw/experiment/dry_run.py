"""Setting stages up without doing their work, to find what only the model and data can show."""

import functools
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from fw.base.errors import located
from fw.config.construct import Call, readers_of_this_run
from fw.core import EarlierStage, Example, Model, Runtime, StageContext
from fw.core.runs.checkpoints import Checkpoint
from fw.core.runs.records import MetricsFile
from fw.core.runs.stored_models import build_model
from fw.core.runtime.randomness import private_random
from fw.core.weights import structural_copy
from fw.experiment.plan import Plan, StagePlan
from fw.models.saved import saved, standing_in

log = logging.getLogger(__name__)

Examples = Callable[[StagePlan, Model, str], Sequence[Example]]


def rehearse(
    plan: Plan, stages: Sequence[StagePlan], examples: Examples, start: Checkpoint | None = None
) -> Model | None:
    """On the CPU, from `start` if given. Returns the last model that it built."""
    runtime = Runtime(parallel=plan.parallel)
    stand_ins: dict[tuple[Path, str | None], Model] = {}
    wanted = {
        _saved_stage(reader)
        for reader in readers_of_this_run([[each.model, each.config] for each in stages])
        if reader.factory is saved
    }

    def waits(parts: object) -> bool:
        readers = (each for each in readers_of_this_run(parts) if each.factory is not EarlierStage)
        return any(r.factory is not saved or _saved_stage(r) not in stand_ins for r in readers)

    with (
        tempfile.TemporaryDirectory() as scratch,
        private_random(runtime.device, plan.seeds.init),
        standing_in(stand_ins),
    ):
        model, shape_known = (start.load_model(), True) if start else (None, False)
        for planned in stages:
            if planned.model and not (start and planned is stages[0]):
                shape_known = not waits(planned.model)
                model = build_model(planned.model) if shape_known else model
            if model is None or waits([planned.config, plan.data_of(planned)]) or not shape_known:
                shape_known &= planned.stage.keeps_shape
                log.info("%s: its config is valid. The rest depends on earlier work.", planned.id)
                continue
            context = StageContext(
                id=planned.id,
                model=model,
                examples=functools.cache(functools.partial(examples, planned, model)),
                data_keys=plan.data.keys(),
                folder=Path(scratch),
                runtime=runtime,
                seeds=plan.seeds.for_stage(planned.id),
                metrics=MetricsFile(Path(scratch) / "metrics.jsonl"),
            )
            with located(planned.config.place):
                for key in planned.data_keys:
                    context.examples(key)
                shape_known = planned.stage.rehearse(context)
            model = context.model
            if shape_known:
                stand_ins |= {key: structural_copy(model) for key in wanted if key[1] == planned.id}
    return model


def _saved_stage(reader: Call) -> tuple[Path, str]:
    return reader.arguments["run"].resolve(), reader.arguments["stage"]
