"""The evaluators that `fw eval --evaluator` names."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fw.base.paths import SearchPath
from fw.config import Lazy, UserError
from fw.config.construct import by_owner, canonical
from fw.core import Context, Evaluator
from fw.evaluation.intervals import EVERY_N
from fw.evaluation.scoring import dry_run, score, score_names
from fw.experiment.in_memory import as_json
from fw.experiment.plan import data_references
from fw.tracking.console import quiet

EvaluatorConfig = str | Mapping[str, Any]
PLACE = "--evaluator"


def without_interval(evaluator: Lazy[Evaluator]) -> Lazy[Evaluator]:
    """Outside a trainer, `every_n` means nothing."""
    return by_owner(evaluator, EVERY_N)[0]


def named_evaluators(
    wanted: EvaluatorConfig | Sequence[EvaluatorConfig],
    configured: Sequence[Lazy[Evaluator]] = (),
    data: str | None = None,
    held_out: str = "val",
    run: Path | None = None,
) -> list[Lazy[Evaluator]]:
    """A name alone takes those of `configured` that have it as their name or label.

    `data` is the key that all must score. Otherwise one that names no key scores `held_out`.
    A stage that one names, as for a saved model, is of `run`.
    """
    chosen: list[Lazy[Evaluator]] = []
    search = SearchPath(run=run)
    for config in [wanted] if isinstance(wanted, str | Mapping) else wanted:
        own = [e for e in configured if config in (e.config["name"], e.config.get("label"))]
        if not own:
            new = without_interval(Lazy("evaluator", as_json(config, PLACE), PLACE, search))
            takes_default = "data" in new.call.defaults and "data" not in new.config
            own = [new.replace(data=held_out) if takes_default and held_out != "val" else new]
        chosen += (pointed_at(data, own) or own) if data else own
    if not chosen:
        raise UserError("name one or more.", PLACE)
    if data and data not in keys_read(chosen):
        raise UserError("none of the evaluators takes a data set. Leave it out.", "--data")
    # A trainer and a later stage may have the same one.
    return list({json.dumps(canonical(e), sort_keys=True): e for e in chosen}.values())


def pointed_at(data: str, evaluators: Sequence[Lazy[Evaluator]]) -> list[Lazy[Evaluator]]:
    """Those that score that set. If none does, all that take a set are pointed at it."""
    # A label names the set that it was written for.
    return [each for each in evaluators if data in keys_read([each])] or [
        each.replace(data=data, **({"label": None} if "label" in each.config else {}))
        for each in evaluators
        if "data" in each.call.defaults
    ]


def keys_read(evaluators: Sequence[Lazy[Evaluator]]) -> list[str]:
    return [reference.value for reference in data_references(list(evaluators))]


def score_named(configs: Sequence[Lazy[Evaluator]], context: Context) -> dict[str, float]:
    """They may be new to this model and this data, so each is tried first."""
    evaluators = [each.build() for each in configs]
    score_names(evaluators)
    with quiet():
        dry_run(evaluators, context)
    return score(evaluators, context)
