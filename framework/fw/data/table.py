"""Data sets whose rows become a prompt and a target through templates."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated

import attrs

from fw.config import Count, HubName, Range, UserError, register
from fw.config.errors import located
from fw.core import Example, Model
from fw.data.readers import Format, Row, read_hub, read_rows
from fw.data.template import columns_in, fill

MaxLength = Annotated[int, Range(4)]


def _filled(template: str, row: Row, what: str) -> str:
    if not any(fill(f"{{{name}}}", row).strip() for name in columns_in(template)):
        raise UserError(f"{row.origin} has an empty {what}. Fill it in or remove the row.")
    return fill(template, row)


class _Rows:
    def __init__(
        self,
        rows: Iterable[Row],
        prompt: str,
        target: str,
        max_length: int | None,
        limit: int | None,
        domain: str | None,
    ) -> None:
        if domain is not None and not columns_in(domain):
            raise UserError(
                f"{domain!r} names no column, so there would be one domain. "
                "Write a column as {name}.",
                ".domain",
            )
        if target and not columns_in(target):
            raise UserError(
                f"{target!r} names no column, so every target would be the same. "
                "Write a column as {name}.",
                ".target",
            )
        if prompt.isidentifier() or ("{" in prompt and not columns_in(prompt)):
            raise UserError(
                f"{prompt!r} names no column, so every prompt would be the same. "
                "Write a column as {name}.",
                ".prompt",
            )
        self.max_length = max_length
        self.prompts: list[str] = []
        self.targets: list[str] = []
        self.domains: list[str | None] = []
        for row in islice(rows, limit):
            with located(".domain"):
                self.domains.append(domain and _filled(domain, row, "domain").strip())
            with located(".prompt"):
                self.prompts.append(fill(prompt, row))
            with located(".target"):
                self.targets.append(target and _filled(target, row, "target"))
        if not self.targets:
            raise UserError("there are no rows to read.")

    def examples(self, model: Model) -> list[Example]:
        encoded = model.text.encode(self.prompts, self.targets, self.max_length)
        return [attrs.evolve(e, domain=d) for e, d in zip(encoded, self.domains, strict=True)]


@register("dataset", "table")
class Table(_Rows):
    """Rows of a CSV, TSV, JSON, JSON Lines or Parquet file, put through templates."""

    def __init__(
        self,
        path: Path,
        target: str,
        prompt: str = "",
        max_length: MaxLength | None = None,
        limit: Count | None = None,
        format: Format | None = None,
        columns: list[str] | None = None,
        quotes: bool = True,
        domain: str | None = None,
    ) -> None:
        rows = read_rows(path, format, columns, quotes)
        super().__init__(rows, prompt, target, max_length, limit, domain)


@register("dataset", "hub")
class Hub(_Rows):
    """One split of a data set that the `datasets` library loads, by hub name or from a folder."""

    def __init__(
        self,
        path: HubName,
        target: str,
        prompt: str = "",
        split: str | None = None,
        subset: str | None = None,
        revision: str | None = None,
        max_length: MaxLength | None = None,
        limit: Count | None = None,
        domain: str | None = None,
    ) -> None:
        rows = read_hub(path, split, subset, revision)
        super().__init__(rows, prompt, target, max_length, limit, domain)
