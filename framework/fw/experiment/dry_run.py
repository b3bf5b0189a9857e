"""Setting stages up without doing their work, to find what only the model and data can show."""

import functools
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from fw.base import text_files
from fw.base.errors import located
from fw.config import Lazy
from fw.config.construct import Call, readers_of_this_run, walk
from fw.core import EarlierStage, Example, Model, Runtime, StageContext
from fw.core.model import build_model, structural_copy
from fw.core.runs.checkpoints import Checkpoint
from fw.core.runs.records import MetricsFile
from fw.core.runtime.devices import choose_device
from fw.core.runtime.randomness import private_random
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan, data_references
from fw.models.saved import saved, standing_in
from fw.train.trainer import Trainer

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


def check(plan: Plan, shown: int) -> str:
    """For `fw check`: rehearses every stage, and returns a report on the data sets."""
    choose_device(plan.device)
    datasets = Datasets(plan.data, plan.seeds.data)
    text_files.log.setLevel(logging.DEBUG)
    try:
        datasets.read(plan.given_data)
    finally:
        text_files.log.setLevel(logging.NOTSET)
    reports: dict[str, str] = {}
    sets: dict[str, Sequence[Example]] = {}

    def examples(_stage: StagePlan, model: Model, key: str) -> Sequence[Example]:
        encoded = sets[key] = datasets.encode(key, model)
        reports[key] = _report(key, encoded, model, shown)  # early stages may add tokens
        return encoded

    model = rehearse(plan, plan.stages, examples)
    for key in plan.given_data:
        if model and key not in reports:
            examples(plan.stages[-1], model, key)
    _warn_of_overlap(plan, sets)
    return "\n".join(reports[key] for key in sorted(reports))


def _warn_of_overlap(plan: Plan, sets: Mapping[str, Sequence[Example]]) -> None:
    """Between what evaluators read and what stages train on."""
    judged, trained = {"val", "test"} & sets.keys(), set()
    for planned in plan.stages:
        parts = (p for p in walk(planned.config) if isinstance(p, Lazy) and p.kind == "evaluator")
        own = {each.value for each in data_references(list(parts))}
        judged |= own & sets.keys()
        if isinstance(planned.stage, Trainer):
            trained |= (set(planned.data_keys) - own | {planned.stage.data}) & sets.keys()
    for training in sorted(trained):
        seen = {hash((each.prompt, each.target)) for each in sets[training]}
        for key in sorted(judged - trained):
            both = [n for n, e in enumerate(sets[key], 1) if hash((e.prompt, e.target)) in seen]
            if both:
                log.warning(
                    "data.%s: %d of %d examples are also in data.%s, first example %d. "
                    "Its scores will look better than they are.",
                    *(key, len(both), len(sets[key]), training, both[0]),
                )


def _report(key: str, examples: Sequence[Example], model: Model, shown: int) -> str:
    def decode(ids: Sequence[int], prompt: str) -> str:
        return model.text.decode(ids, prompt) if hasattr(model, "text") else " ".join(map(str, ids))

    counts = f"{len(examples):,} examples, {sum(example.cut > 0 for example in examples):,} cut"
    if domains := {example.domain for example in examples} - {None}:
        counts += f", in {len(domains):,} domain{'s' * (len(domains) > 1)}"
    lines = [f"data.{key}: {counts}. Scored tokens are in «».", ""]
    for example in examples[:shown]:
        prompt = example.prompt_text
        text = "".join(
            f"{decode(read, prompt)}«{decode(scored, prompt)}»" for read, scored in example.parts()
        )
        lines.insert(-1, "  " + text.replace("\n", "\\n"))
    return "\n".join(lines)
