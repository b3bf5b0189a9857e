"""Data sets whose rows become a prompt and a target through templates."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Annotated

from fw.config import Count, HubName, Range, UserError, register
from fw.config.errors import import_extra, located, summarize
from fw.core import Example, Model
from fw.data.readers import Format, Row, read_rows
from fw.data.template import columns_in, fill

MaxLength = Annotated[int, Range(4)]


class _Rows:
    def __init__(
        self,
        rows: Iterable[Row],
        prompt: str,
        target: str,
        max_length: int | None,
        limit: int | None,
    ) -> None:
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
        for row in islice(rows, limit):
            with located(".prompt"):
                self.prompts.append(fill(prompt, row))
            with located(".target"):
                self.targets.append(fill(target, row))
                if target and not any(
                    fill(f"{{{name}}}", row).strip() for name in columns_in(target)
                ):
                    raise UserError(
                        f"{row.origin} has an empty target. Fill it in or remove the row."
                    )
        if not self.targets:
            raise UserError("there are no rows to read.")

    def examples(self, model: Model) -> list[Example]:
        return model.text.encode(self.prompts, self.targets, self.max_length)


@register("dataset", "table")
class Table(_Rows):
    """Rows of a CSV, TSV, JSON, JSON Lines or Parquet file, put through two templates."""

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
    ) -> None:
        super().__init__(
            read_rows(path, format, columns, quotes), prompt, target, max_length, limit
        )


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
    ) -> None:
        datasets = import_extra("datasets", "hub")
        datasets.disable_progress_bars()
        saved = any((Path(path) / name).exists() for name in ("dataset_dict.json", "state.json"))
        wanted = split or "train"
        if saved and (subset or revision):
            raise UserError("a folder that save_to_disk wrote has no subset or revision.")
        try:
            if saved:
                loaded = datasets.load_from_disk(path)
                loaded = loaded[wanted] if isinstance(loaded, dict) else loaded
            else:
                loaded = datasets.load_dataset(path, subset, split=wanted, revision=revision)
        except Exception as error:  # `datasets` has no common base class for its errors
            raise UserError(
                f'cannot load the split "{wanted}" of "{path}" ({summarize(error)})\n'
                "Check the name, subset and split, and the network."
            ) from error
        if split and (Path(path) / "state.json").exists() and str(loaded.split) != split:
            raise UserError(f'{path} holds a single split, and not "{split}". Remove it.', ".split")
        rows = (Row(row, f"{path}, row {number}") for number, row in enumerate(loaded, 1))
        super().__init__(rows, prompt, target, max_length, limit)
