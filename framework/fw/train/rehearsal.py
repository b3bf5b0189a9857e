"""`fw check`: set every stage up without doing its work, and show what the model would see."""

import functools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fw.config.construct import readers_of_this_run
from fw.config.errors import located
from fw.core import Example, Model, Runtime, StageContext
from fw.core.metrics import MetricsFile
from fw.core.model import build_model
from fw.core.randomness import private_random
from fw.core.runtime import choose_device
from fw.train.datasets import Datasets
from fw.train.plan import Plan

log = logging.getLogger(__name__)


def rehearse(plan: Plan, shown: int) -> str:
    """Returns a report on the data sets. The models stay on the CPU."""
    choose_device(plan.device)
    datasets = Datasets(plan.data)
    datasets.read(plan.given_data)
    reports: dict[str, str] = {}

    def examples(model: Model, key: str) -> Sequence[Example]:
        encoded = datasets.encode(key, model)
        reports.setdefault(key, _report(key, encoded, model, shown))
        return encoded

    runtime = Runtime(precision=plan.precision)
    with tempfile.TemporaryDirectory() as scratch, private_random(runtime.device, plan.seeds.init):
        for planned in plan.stages:
            if planned.model and not readers_of_this_run(planned.model):
                model, shape_known = build_model(planned.model), True
            shape_known = shape_known and not readers_of_this_run(plan.inputs(planned))
            if not shape_known:
                log.info(
                    "%s: its config is valid. The rest depends on an earlier stage's work.",
                    planned.id,
                )
                continue
            context = StageContext(
                id=planned.id,
                model=model,
                examples=functools.cache(functools.partial(examples, model)),
                data_keys=plan.data.keys(),
                folder=Path(scratch),
                runtime=runtime,
                seeds=plan.seeds.for_stage(planned.id),
                metrics=MetricsFile(Path(scratch) / "metrics.jsonl"),
            )
            with located(planned.config.place):
                shape_known = planned.stage.rehearse(context)
        for key in plan.given_data:
            if key not in reports:
                examples(model, key)
    return "\n".join(reports[key] for key in sorted(reports))


def _report(key: str, examples: Sequence[Example], model: Model, shown: int) -> str:
    decode = model.text.decode if hasattr(model, "text") else lambda ids: " ".join(map(str, ids))
    cut = sum(example.cut > 0 for example in examples)
    lines = [f"data.{key}: {len(examples):,} examples, {cut:,} cut. Scored tokens are in «».", ""]
    for example in examples[:shown]:
        text = f"{decode(example.prompt)}«{decode(example.target)}»"
        lines.insert(-1, "  " + text.replace("\n", "\\n"))
    return "\n".join(lines)
