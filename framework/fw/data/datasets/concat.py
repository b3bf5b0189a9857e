"""Several data sets as one."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence, Sized
from itertools import accumulate, chain
from typing import Any

import attrs

from fw.config import UserError, located, register
from fw.core import Dataset, Example, Model
from fw.data.datasets.summary import combine, summarize
from fw.data.datasets.token_cache import Stored


def examples_of(dataset: Dataset, model: Model) -> Sequence[Example]:
    """As a sequence, even if it yields them."""
    try:
        examples = dataset.examples(model)
        return examples if isinstance(examples, Sized) else list(examples or ())
    except AttributeError as error:
        if error.obj is model and error.name == "text":
            raise UserError("the model has no tokenizer to read it with. Give it one.") from error
        raise


def token_bytes(examples: Sequence[Example]) -> Iterator[bytes]:
    """What tells each example from others: the ids of its prompt and its target."""
    if isinstance(examples, _Chain):
        return chain.from_iterable(map(token_bytes, examples.parts))
    if isinstance(examples, Stored):
        return examples.token_bytes()
    return (array("i", each.prompt + each.target).tobytes() for each in examples)


class _Chain(Sequence[Example]):
    """Leaves the parts that are on disk there."""

    def __init__(self, parts: Sequence[Sequence[Example]], model: Model) -> None:
        self.parts, self._starts = parts, [0, *accumulate(map(len, parts))]
        self.summary = combine([summarize(part, model) for part in parts])

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        rows = range(len(self))[index]
        if isinstance(rows, range):
            return [self[row] for row in rows]
        part = bisect_right(self._starts, rows) - 1
        return self.parts[part][rows - self._starts[part]]


@register("dataset", "concat")
@attrs.frozen
class Concat:
    """The examples of each of `parts` in turn."""

    parts: Sequence[Dataset]
    """The data sets, in the order in which their examples follow each other."""

    def examples(self, model: Model) -> Sequence[Example]:
        parts = []
        for number, part in enumerate(self.parts):
            with located(f".parts.{number}"):
                parts.append(examples_of(part, model))
        return _Chain(parts, model) if parts else []
