"""Data sets whose rows become a prompt and a target through templates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import attrs

from fw.base.text_files import log, uncompressed_suffix
from fw.config import Count, HubName, Natural, Range, UserError, register, suggest
from fw.config.annotations import PathPattern
from fw.core import Example, Model
from fw.data.datasets.shuffling import shuffled
from fw.data.datasets.source import Source
from fw.data.datasets.template import cell_text, columns_in, fill, foreign_syntax, has_cell
from fw.data.readers.delimited import Delimiter
from fw.data.readers.file_lists import TABLE_SUFFIXES, list_files
from fw.data.readers.formats import Format, read_rows
from fw.data.readers.hub import load_split
from fw.data.readers.rows import Row

MaxLength = Annotated[int, Range(4)]


def is_table(path: Path) -> bool:
    return uncompressed_suffix(path) in TABLE_SUFFIXES


class _Texts(NamedTuple):
    prompt: str
    target: str
    domain: str | None


@attrs.frozen
class _Templates:
    prompt: str
    target: str
    domain: str | None
    defaults: Mapping[str, str]

    def __attrs_post_init__(self) -> None:
        advice = "Write a column as {name}."
        if self.domain is not None and not columns_in(self.domain):
            problem = f"{self.domain!r} names no column, so there would be one domain."
            raise UserError(f"{problem} {advice}", ".domain")
        if self.target and not columns_in(self.target):
            problem = f"{self.target!r} names no column, so every target would be the same."
            raise UserError(f"{problem} {advice}", ".target")
        if self.prompt.isidentifier() or ("{" in self.prompt and not columns_in(self.prompt)):
            problem = f"{self.prompt!r} names no column, so every prompt would be the same."
            raise UserError(f"{problem} {advice}", ".prompt")
        for name in self.defaults:
            if name not in self.names:
                problem = f'no template names "{name}". {suggest(name, self.names)}'
                raise UserError(problem, ".defaults")

    @property
    def names(self) -> list[str]:
        templates = (self.prompt, self.target, self.domain or "")
        return [name for template in templates for name in columns_in(template)]

    def texts(self, rows: Iterable[Row]) -> Iterator[_Texts]:
        never_present, number = list(self.defaults), 0
        for number, row in enumerate(rows, 1):
            if number == 1:
                self._warn_of_foreign_syntax(row)
            never_present = [name for name in never_present if not has_cell(row, name)]
            try:  # `located` would cost a second for each million cells
                place = ".domain"
                domain = self.domain and self._nonempty(self.domain, row, "domain").strip()
                place = ".prompt"
                prompt = fill(self.prompt, row, self.defaults)
                place = ".target"
                target = self.target and self._nonempty(self.target, row, "target")
            except UserError as error:
                raise UserError(error.message, place) from None
            yield _Texts(prompt, target, domain)
        for name in never_present:
            log.warning('None of the %d rows has "%s", so all take its default.', number, name)

    def _nonempty(self, template: str, row: Row, what: str) -> str:
        if not any(cell_text(row, name, self.defaults).strip() for name in columns_in(template)):
            raise UserError(f"{row.origin} has an empty {what}. Fill it in or remove the row.")
        return fill(template, row, self.defaults)

    def _warn_of_foreign_syntax(self, row: Row) -> None:
        for template in (self.prompt, self.target, self.domain or ""):
            for part, column in foreign_syntax(template, row):
                log.warning(
                    'The template %r names the column "%s" in %s, whose braces stay as text. '
                    "A template knows only {%s}.",
                    template,
                    column,
                    part,
                    column,
                )


@attrs.frozen
class _Selection:
    shuffle_seed: int | None
    skip: int
    limit: int | None

    def texts(self, rows: Iterable[Row], templates: _Templates) -> Iterator[_Texts]:
        stop = self.limit and self.skip + self.limit
        if self.shuffle_seed is None:
            return templates.texts(islice(rows, self.skip, stop))
        chosen = shuffled(templates.texts(rows), self.shuffle_seed, slice(self.skip, stop))
        return starmap(_Texts, chosen)


class _Rows:
    def __init__(
        self,
        rows: Callable[[], Iterable[Row]],
        files: Sequence[Path],
        reading: list[Any],
        templates: _Templates,
        selection: _Selection,
        max_length: int | None,
    ) -> None:
        """`files` and `reading` tell one set of rows from another, without going through them."""
        settings = [reading, attrs.asdict(templates), attrs.asdict(selection), max_length]
        self.max_length = max_length
        self.source = Source(lambda: selection.texts(rows(), templates), files, settings)
        if self.source.is_empty:
            after = f" after the {selection.skip:,} that are skipped" if selection.skip else ""
            raise UserError(f"there are no rows to read{after}.")

    def examples(self, model: Model) -> Sequence[Example]:
        def encode(rows: list[_Texts]) -> Iterator[Example]:
            prompts, targets, domains = zip(*rows, strict=True)
            encoded = model.text.encode(prompts, targets, self.max_length)
            for example, domain in zip(encoded, domains, strict=True):
                yield attrs.evolve(example, domain=domain) if domain else example

        return self.source.examples(model, lambda groups: chain.from_iterable(map(encode, groups)))


@register("dataset", "table")
class Table(_Rows):
    """Rows of CSV, TSV, JSON, JSON Lines, Parquet or Excel files, put through templates."""

    def __init__(
        self,
        path: PathPattern | list[PathPattern],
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
        defaults: Mapping[str, str] | None = None,
        skip: Natural = 0,
        shuffle_seed: Natural | None = None,
    ) -> None:
        templates = _Templates(prompt, target, domain, dict(defaults or {}))
        files = list_files(path, is_table, "tables")
        options: dict[str, Any] = {
            "format": format,
            "columns": columns,
            "quotes": quotes,
            "delimiter": delimiter,
            "sheet": sheet,
            "encoding": encoding,
        }
        read = partial(read_rows, wanted=templates.names, **options)
        if not all(map(Path.is_file, files)):
            read = cache(read)  # type: ignore[assignment]  # a pipe can be opened only once
        super().__init__(
            lambda: chain.from_iterable(map(read, files)),
            files,
            ["table", options, [file.suffixes for file in files]],
            templates,
            _Selection(shuffle_seed, skip, limit),
            max_length,
        )


@register("dataset", "hub")
class Hub(_Rows):
    """One split of a data set that the `datasets` library loads: a hub name, or local files."""

    def __init__(
        self,
        path: HubName | list[HubName],
        target: str,
        prompt: str = "",
        split: str | None = None,
        subset: str | None = None,
        revision: str | None = None,
        max_length: MaxLength | None = None,
        limit: Count | None = None,
        domain: str | None = None,
        encoding: str | None = None,
        defaults: Mapping[str, str] | None = None,
        skip: Natural = 0,
        shuffle_seed: Natural | None = None,
    ) -> None:
        templates = _Templates(prompt, target, domain, dict(defaults or {}))
        names = path if isinstance(path, list) else [path]
        parts = [load_split(name, split, subset, revision, encoding) for name in names]
        is_on_disk = all(part.files for part in parts)
        super().__init__(
            lambda: chain.from_iterable(parts),
            [file for part in parts for file in part.files] if is_on_disk else [],
            ["hub", split, [part.loaded.features.to_dict() for part in parts]],
            templates,
            _Selection(shuffle_seed, skip, limit),
            max_length,
        )
