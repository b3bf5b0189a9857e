"""The only place that knows older formats. Each record is converted in memory, as it is read.

Stored files stay as they are, since checkpoints are checksummed and share them by hard links.
Format 1 was written by two releases. The second added keys, and marked its models `rules: 2`.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from fw.config import UserError
from fw.core.building import Conventions

FORMAT_VERSION = 2

Record = dict[str, Any]

_FIRST_CONVENTIONS = Conventions(
    text_split="apart",
    decoder_start="config",
    adapter_sites="by_name",
    position_limit="config",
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


def stage(record: Record) -> Record:
    """Of `stage.json`."""
    return record if "conventions" in record else _with_conventions(record)


def _with_conventions(record: Record) -> Record:
    others = dict(record)
    conventions = _FIRST_CONVENTIONS if others.pop("rules", 1) == 1 else Conventions()
    return others | {"conventions": attrs.asdict(conventions)}


def _without_dtype(model: Record) -> Record:
    """The first release ignored `config: { dtype: ... }`, and trained in fp32."""
    changed = {key: _without_dtype(v) if isinstance(v, dict) else v for key, v in model.items()}
    if isinstance(changed.get("config"), dict):
        changed["config"].pop("dtype", None)
    return changed
