"""`fw check`: a dry run of every stage, and a report on the data."""

import logging
from collections.abc import Sequence

from fw.base import text_files
from fw.core import Example, Model
from fw.core.runtime.devices import choose_device
from fw.data.datasets.summary import summarize
from fw.experiment import held_out
from fw.experiment.check.dry_run import dry_run
from fw.experiment.check.showing import show
from fw.experiment.data_loading import Datasets
from fw.experiment.plan import Plan, StagePlan


def check(plan: Plan, shown: int, step: bool = False) -> str:
    """For `fw check`: makes a dry run of every stage, and returns a report on the data sets."""
    choose_device(plan.device)
    datasets = Datasets(plan.data, plan.seeds.data)
    reports: dict[str, str] = {}

    def examples(_stage: StagePlan, model: Model, key: str) -> Sequence[Example]:
        encoded = datasets.encode(key, model)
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
    for key in sorted(reports):
        held_out.count_overlap(plan, key, datasets)
    return "\n".join(reports[key] for key in sorted(reports))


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
