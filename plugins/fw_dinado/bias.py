"""The settings under which labelled rows are no plain samples of the base model."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fw import Run

Config = Mapping[str, Any]
Locate = Callable[[str], str]
"""Finds the folder that an experiment names."""

_PLAIN_SAMPLER = {
    "name": "sample",
    "temperature": 1,
    "top_k": None,
    "top_p": 1,
    "repetition_penalty": 1,
    "min_new_tokens": 0,
    "banned_tokens": [],
    "stop": [],
    "guide": None,
}


def biases(trainer: Config, experiment: Config, locate: Locate) -> Iterator[str]:
    """Each says what is biased, and how to change that."""
    mixed = _named(trainer.get("data_scheduler", "shuffle")).get("others", [])
    for key in [trainer.get("data", "train"), *(each["data"] for each in mixed)]:
        data = _data_set(experiment, key, "labelled")
        yield from _of_labelled(data, f"data.{key}", experiment, locate)


def _of_labelled(data: Config, place: str, experiment: Config, locate: Locate) -> Iterator[str]:
    for number, part in enumerate(data.get("parts", ()) if data["name"] == "concat" else ()):
        yield from _of_labelled(_named(part), f"{place}.parts.{number}", experiment, locate)
    if data["name"] != "labelled":
        return
    for key in filter(data.get, ("balanced", "accepted_only")):
        yield f"{place}.{key} changes how often each label occurs. Set it to false"
    label, experiment = _source(data, experiment, locate)
    if label.get("references"):
        yield (
            f"stages.{label['id']}.references adds texts that the model did not write. "
            "Remove it (use_references: false)"
        )
    if label.get("name") == "label":
        yield from _of_sampler(
            _data_set(experiment, label["data"], "generated"), experiment, locate
        )


def _of_sampler(data: Config, experiment: Config, locate: Locate) -> Iterator[str]:
    stage = _source(data, experiment, locate)[0] if data["name"] == "generated" else {}
    if stage.get("name") == "generate":
        decoder = _named(stage.get("decoder", "greedy"))
        for key, plain in _PLAIN_SAMPLER.items():
            if decoder.get(key, plain) != plain:
                advice = "Use the decoder 'sample'" if key == "name" else "Remove it"
                yield f"stages.{stage['id']}.decoder.{key} changes what is drawn. {advice}"


def _named(component: str | Config) -> Config:
    return {"name": component} if isinstance(component, str) else component


def _data_set(experiment: Config, key: str, output_dataset: str) -> Config:
    """A key that names no data set is the id of a stage, and stands for its output."""
    given = (experiment.get("data") or {}).get(key)
    return _named(given) if given else {"name": output_dataset, "stage": key}


def _source(data: Config, experiment: Config, locate: Locate) -> tuple[Config, Config]:
    """The stage that a data set reads, and its experiment. A missing one is reported elsewhere."""
    if run := data.get("run"):
        folder = Path(locate(run))
        experiment = Run(folder).config if (folder / "run.json").is_file() else {}
    stages = map(_named, experiment.get("stages") or ())
    return next((each for each in stages if each.get("id") == data.get("stage")), {}), experiment
