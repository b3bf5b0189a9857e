"""The only place that knows older formats. Each record is converted in memory, as it is read.

Stored files stay as they are, since checkpoints are checksummed and share them by hard links.
Format 1 was written by two releases. The second added keys, and marked its models `rules: 2`.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import attrs

from fw.config import UserError
from fw.core.building import Conventions
from fw.core.runs import storage

FORMAT_VERSION = 2

Record = dict[str, Any]

_TEMPLATES = ("prompt", "target", "pair", "label", "domain", "chosen", "rejected")
_SECOND_CONVENTIONS = Conventions(
    guesses_target_language=True, allows_missing_weights=True, always_pads=True
)
_FIRST_CONVENTIONS = attrs.evolve(
    _SECOND_CONVENTIONS,
    text_split="apart",
    decoder_start="config",
    adapter_sites="by_name",
    position_limit="config",
    stops_at_turn_end=False,
    allows_lookahead=True,
    trains_tables=True,
)


def check_format(place: Path, record: Mapping[str, Any]) -> None:
    if not isinstance(version := record.get("format_version"), int):
        raise UserError(f"{place} has no format version: fw did not write it, or it is damaged.")
    if not 1 <= version <= FORMAT_VERSION:
        raise UserError(
            f"{place} has format version {version}, and this fw reads up to version "
            f"{FORMAT_VERSION}. Upgrade fw."
        )


def model(description: Record) -> Record:
    """Of `model.json`."""
    if description["format_version"] > 1 or not description.get("source"):
        return description
    source = _with_conventions(description["source"])
    if description["source"].get("rules", 1) == 1:
        source["config"] = _without_dtype(source["config"])
    return description | {"format_version": FORMAT_VERSION, "source": source}


def run(info: Record, folder: Path) -> Record:
    """Of `run.json`. Where it has no starting time, the run's files tell."""
    if "started" in info:
        return info
    earliest = min(file.stat().st_mtime for file in folder.glob("*.json*"))
    return info | {"started": datetime.fromtimestamp(earliest, UTC).isoformat()}


def config(experiment: Record, info: Record) -> Record:
    """Of `config.json`, so that its data sets give the examples that they gave."""
    if info["format_version"] > 1 or not experiment.get("data"):
        return experiment
    return experiment | {"data": {key: _data_set(each) for key, each in experiment["data"].items()}}


def stage(record: Record, folder: Path) -> Record:
    """Of `stage.json`. A hash of examples that cannot be made again becomes None."""
    if "conventions" in record:
        return record
    data = {}
    for key, used in record["data"].items():
        data[key] = {"examples_sha256": None} | used
        if data[key].pop("reading_rules", 1) == 1 and _packed_its_prompts(folder):
            data[key] |= {"tokens_sha256": None, "examples_sha256": None}
    return _with_conventions(record) | {"data": data, "default_checkpoint": "last", "sources": {}}


def manifest(record: Record) -> Record:
    """Of `checkpoint.json`."""
    return record | {"media": record.get("media", 0)}


def state(saved: Record) -> Record:
    """Of a trainer's checkpoint. Any other stage's state is that stage's own business."""
    parts = saved.get("training")
    is_trainers = isinstance(parts, dict) and parts.keys() >= {"averages", "best", "random"}
    if not is_trainers or "stopped" in saved:
        return saved
    parts = {
        # The first release neither trained nor saved an objective's parameters.
        "fw/objective": {"trains": False, "modules": None, "own": None},
        "fw/frozen": [],
        **saved["training"],
    }
    parts["best"] = {"metric": "val/loss"} | parts["best"]
    for name in parts:
        if name.startswith("updaters/"):
            parts[name] = {"other_optimizers": []} | parts[name]
    return saved | {"training": parts, "stopped": False}


def _data_set(given: Any) -> Any:
    """Doubled braces were a brace and then a column, and second speakers were not trained."""
    if not isinstance(given, dict):
        return given
    changed: Record = {"also_second": False} if given.get("name") == "dialogues" else {}
    for key, value in given.items():
        if key in _TEMPLATES and isinstance(value, str):
            value = re.sub(r"\{(\{[^{}]+\})\}", r"{lbrace}\1{rbrace}", value)
        changed[key] = list(map(_data_set, value)) if key == "parts" else value
    return changed


def _packed_its_prompts(folder: Path) -> bool:
    """A parser on a pretrained encoder read the same pieces, but they had other numbers."""
    for file in folder.glob("checkpoints/step-*/model.json"):
        with suppress(UserError):  # it is damaged, and another may be whole
            config = (storage.read_json(file).get("source") or {}).get("config", {})
            return config.get("name") == "parser" and bool(config.get("pretrained"))
    return False


def _with_conventions(record: Record) -> Record:
    others = dict(record)
    conventions = _FIRST_CONVENTIONS if others.pop("rules", 1) == 1 else _SECOND_CONVENTIONS
    return others | {"conventions": attrs.asdict(conventions)}


def _without_dtype(model: Record) -> Record:
    """The first release ignored `config: { dtype: ... }`, and trained in fp32."""
    changed = {key: _without_dtype(v) if isinstance(v, dict) else v for key, v in model.items()}
    if isinstance(changed.get("config"), dict):
        changed["config"].pop("dtype", None)
    return changed
