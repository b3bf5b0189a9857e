"""Data sets whose rows become a prompt and a target through templates."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import attrs

from fw.base.paths import file_sha256
from fw.config import Count, HubName, Range, UserError, register
from fw.core import Example, Model
from fw.data.datasets.template import cell_text, columns_in, fill
from fw.data.datasets.token_cache import Source
from fw.data.readers.delimited import Delimiter
from fw.data.readers.formats import Format, read_hub, read_rows
from fw.data.readers.rows import Row

MaxLength = Annotated[int, Range(4)]


def _fill_nonempty(template: str, row: Row, what: str) -> str:
    if not any(cell_text(row, name).strip() for name in columns_in(template)):
        raise UserError(f"{row.origin} has an empty {what}. Fill it in or remove the row.")
    return fill(template, row)


class _Texts(NamedTuple):
    prompt: str
    target: str
    domain: str | None


class _Rows:
    def __init__(
        self,
        rows: Iterable[Row],
        prompt: str,
        target: str,
        max_length: int | None,
        limit: int | None,
        domain: str | None,
        origin: Callable[[], Any] | None = None,
    ) -> None:
        """`origin` tells one set of rows from another, without going through them."""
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

        def texts() -> Iterator[_Texts]:
            for row in islice(rows, limit):
                try:  # `located` would cost a second for each million cells
                    place = ".domain"
                    topic = domain and _fill_nonempty(domain, row, "domain").strip()
                    place = ".prompt"
                    asked = fill(prompt, row)
                    place = ".target"
                    answer = target and _fill_nonempty(target, row, "target")
                except UserError as error:
                    raise UserError(error.message, place) from None
                yield _Texts(asked, answer, topic)

        def content() -> list[Any]:
            source = origin() if origin else _digest(texts())
            return [source, prompt, target, domain, limit, max_length]

        self.max_length, self.source = max_length, Source(texts, content)
        if not self.source.first:
            raise UserError("there are no rows to read.")

    def examples(self, model: Model) -> Sequence[Example]:
        def encode(rows: list[_Texts]) -> Iterator[Example]:
            prompts, targets, domains = zip(*rows, strict=True)
            encoded = model.text.encode(prompts, targets, self.max_length)
            for example, domain in zip(encoded, domains, strict=True):
                yield attrs.evolve(example, domain=domain) if domain else example

        return self.source.examples(model, encode)


def _digest(rows: Iterable[_Texts]) -> str:
    digest = hashlib.sha256()
    for row in rows:
        digest.update(repr(row).encode())
    return digest.hexdigest()


@register("dataset", "table")
class Table(_Rows):
    """Rows of a CSV, TSV, JSON, JSON Lines, Parquet or Excel file, put through templates."""

    def __init__(
        self,
        path: Path,
        target: str,
        prompt: str = "",
        max_length: MaxLength | None = None,
        limit: Count | None = None,
        format: Format | None = None,
        columns: list[str] | None = None,
        quotes: bool | None = None,
        delimiter: Delimiter | None = None,
        sheet: str | None = None,
        domain: str | None = None,
        encoding: str | None = None,
    ) -> None:
        wanted = [name for each in (prompt, target, domain or "") for name in columns_in(each)]
        rows = read_rows(
            path,
            format,
            columns,
            quotes,
            wanted=wanted,
            sheet=sheet,
            delimiter=delimiter,
            encoding=encoding,
        )

        def origin() -> list[Any]:
            return [
                file_sha256(path),
                path.suffixes,
                format,
                columns,
                quotes,
                delimiter,
                sheet,
                encoding,
            ]

        known = origin if path.is_file() else None  # and not a pipe
        super().__init__(rows, prompt, target, max_length, limit, domain, known)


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
        encoding: str | None = None,
    ) -> None:
        rows = read_hub(path, split, subset, revision, encoding)
        super().__init__(rows, prompt, target, max_length, limit, domain)
