"""What the benchmarks share: turning rows into examples, and accuracy by group."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fw import Example, Model, UserError
from fw.data import Row, read_rows
from fw.evaluation import mean_score


@attrs.frozen
class Pair:
    prompt: str
    target: str
    domain: str | None = None
    extra: Mapping[str, Any] = attrs.field(factory=dict)


class Pairs:
    """The rows of a benchmark.

    Args:
        limit: Only this many of the first rows are kept.
        max_length: A longer example is cut. By default, one over the model's limit is an error.
        quotes: Whether double quotes enclose cells, or are text. By default the file tells.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(self, pairs: Iterable[Pair], max_length: int | None) -> None:
        self.pairs, self.max_length = list(pairs), max_length
        if not self.pairs:
            raise UserError("there are no rows to read.")

    def examples(self, model: Model) -> list[Example]:
        return encode_pairs(model, self.pairs, self.max_length)


def marked(model: Model, prompt: str) -> str:
    """A causal model reads prompt and target as one text, so it needs a mark between them."""
    return f"{prompt} =>" if model.text.joined else prompt


def encode_pairs(model: Model, pairs: Sequence[Pair], max_length: int | None) -> list[Example]:
    space = " " if model.text.joined else ""
    encoded = model.text.encode(
        [marked(model, pair.prompt) for pair in pairs],
        [space + pair.target for pair in pairs],
        max_length,
    )
    return [
        attrs.evolve(example, domain=pair.domain, extra={**example.extra, **pair.extra})
        for example, pair in zip(encoded, pairs, strict=True)
    ]


def read_tsv(
    path: Path, columns: Sequence[str], quotes: bool | None, encoding: str | None
) -> Iterable[Row]:
    """The benchmarks' own files quote nothing, but a copy that went through a spreadsheet does."""
    return read_rows(path, "tsv", columns, quotes, encoding=encoding)


def text_of(row: Row, column: str) -> str:
    value = row.cells.get(column)
    if not isinstance(value, str) or not value.strip():
        raise UserError(f'{row.origin} has no text for "{column}". Fill it in or remove the row.')
    return value.strip()


def percentages(name: str, marks: Iterable[tuple[bool, Sequence[str]]]) -> dict[str, float]:
    """How many are right, as `name` over all, and as `name/<group>` for each group that occurs."""
    groups: dict[str, list[bool]] = defaultdict(list)
    for right, own_groups in marks:
        for key in (name, *(f"{name}/{group}" for group in own_groups)):
            groups[key].append(right)
    return {
        key: mean_score([100 * right for right in each]) for key, each in sorted(groups.items())
    }
