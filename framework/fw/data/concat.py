"""Several data sets as one."""

from collections.abc import Sequence

import attrs

from fw.config import located, register
from fw.core import Dataset, Example, Model


@register("dataset", "concat")
@attrs.frozen
class Concat:
    """The examples of each of `parts` in turn."""

    parts: Sequence[Dataset]

    def examples(self, model: Model) -> list[Example]:
        examples: list[Example] = []
        for number, part in enumerate(self.parts):
            with located(f".parts.{number}"):
                examples += part.examples(model)
        return examples
