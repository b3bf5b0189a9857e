"""`fw check`: a dry run of every stage, and a report on the data."""

import logging
from collections.abc import Mapping, Sequence

from fw.base import text_files
from fw.config import Lazy
from fw.config.construct import walk
from fw.core import Example, Model
from fw.core.runtime.devices import choose_device
from fw.data.datasets.summary import summarize
from fw.experiment.check.dry_run import dry_run
from fw.experiment.check.showing import show
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan, data_references
from fw.train.trainer import Trainer

log = logging.getLogger(__name__)


def check(plan: Plan, shown: int, step: bool = False) -> str:
    """For `fw check`: makes a dry run of every stage, and returns a report on the data sets."""
    choose_device(plan.device)
    datasets = Datasets(plan.data, plan.seeds.data)
    reports: dict[str, str] = {}
    sets: dict[str, Sequence[Example]] = {}

    def examples(_stage: StagePlan, model: Model, key: str) -> Sequence[Example]:
        encoded = sets[key] = datasets.encode(key, model)
        reports[key] = _report(key, encoded, model, shown)  # early stages may add tokens
        return encoded

    text_files.log.setLevel(logging.DEBUG)
    try:
        datasets.read(plan.given_data)
        model = dry_run(plan, plan.stages, datasets, examples, takes_step=step)
        for key in plan.given_data:
            if model and key not in reports:
                examples(plan.stages[-1], model, key)
    finally:
        text_files.log.setLevel(logging.NOTSET)
    _warn_of_overlap(plan, sets)
    return "\n".join(reports[key] for key in sorted(reports))


def _warn_of_overlap(plan: Plan, sets: Mapping[str, Sequence[Example]]) -> None:
    """Between what evaluators read and what stages train on."""
    held_out, trained = {"val", "test"} & sets.keys(), set()
    for planned in plan.stages:
        parts = (p for p in walk(planned.config) if isinstance(p, Lazy) and p.kind == "evaluator")
        own = {each.value for each in data_references(list(parts))}
        if isinstance(planned.stage, Trainer) and planned.stage.val_data:
            own.add(planned.stage.val_data)
        held_out |= own & sets.keys()
        if isinstance(planned.stage, Trainer):
            trained |= (set(planned.data_keys) - own | {planned.stage.data}) & sets.keys()
    hashes = {key: [hash((e.prompt, e.target)) for e in sets[key]] for key in held_out - trained}
    wanted = {each for own in hashes.values() for each in own}
    for training in sorted(trained) if wanted else ():
        seen = wanted.intersection(hash((each.prompt, each.target)) for each in sets[training])
        for key in sorted(hashes):
            both = [number for number, each in enumerate(hashes[key], 1) if each in seen]
            if both:
                log.warning(
                    "data.%s: %d of %d examples are also in data.%s, first example %d. "
                    "Its scores will look better than they are.",
                    key,
                    len(both),
                    len(sets[key]),
                    training,
                    both[0],
                )


def _report(key: str, examples: Sequence[Example], model: Model, shown: int) -> str:
    counts = f"{len(examples):,} examples, {summarize(examples, model).cut_examples:,} cut"
    if domains := {example.domain for example in examples} - {None}:
        counts += ", in 1 domain" if len(domains) == 1 else f", in {len(domains):,} domains"
    has_labels = not examples[0].target and examples[0].labels is not None
    if has_labels and not isinstance(examples[0].labels, float):
        counts += f", {len({label for each in examples for label in each.label_list}):,} classes"
    lines = [f"data.{key}: {counts}. {'Labels' if has_labels else 'Scored tokens'} are in «»."]
    lines += [f"  {line}" for example in examples[:shown] for line in show(example, model)]
    return "\n".join([*lines, ""])
