"""CLINC150 (Larson et al., 2019): requests to an assistant, with 15 intents in each domain."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from fw import Example, Model, UserError, register
from fw.config import suggest
from fw.data import Row, encode_rows


@register("dataset", "clinc150")
class Clinc:
    """The requests of some `domains` (default: all), labelled with their intents.

    `path` is the published data_full.json, and `domains_path` its domains.json.

    Args:
        path: The published file of questions and intents.
        domains_path: The published file that lists each domain's intents.
        split: The part of that file to read.
        domains: The domains whose intents are kept. By default all are.
    """

    def __init__(
        self,
        path: Path,
        domains_path: Path,
        split: Literal["train", "val", "test"] = "train",
        domains: Sequence[str] | None = None,
    ) -> None:
        intents, splits = _read(domains_path), _read(path)
        for name in domains or ():
            if name not in intents:
                raise UserError(
                    f'there is no domain "{name}". {suggest(name, intents)}', ".domains"
                )
        if split not in splits:
            raise UserError(f'{path} has no split "{split}". Name data_full.json.', ".path")
        domain_of = {intent: name for name in domains or intents for intent in intents[name]}
        self.rows = [
            Row(
                {"text": text, "intent": intent, "domain": domain_of[intent]},
                f"{path}, {split} {number}",
            )
            for number, (text, intent) in enumerate(splits[split], 1)
            if intent in domain_of
        ]
        if not self.rows:
            raise UserError("there are no rows to read.")

    def examples(self, model: Model) -> list[Example]:
        return encode_rows(model, self.rows, prompt="{text}", label="{intent}", domain="{domain}")


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Download it again.") from error
