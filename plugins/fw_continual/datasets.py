"""Making any data set a task's, and reading RNNLG."""

import json
import random
from itertools import islice
from pathlib import Path

import attrs
import torch

from fw import Example, Model, UserError, register
from fw.config import Count, located
from fw.core import Dataset, derive_seed
from fw.data import read_lines
from fw_continual.model import continual


@register("dataset", "task")
@attrs.frozen(kw_only=True)
class TaskData:
    """The examples of `data` as those of `task`, with `question` after each prompt.

    `sample` keeps that many of them, drawn at random.
    """

    task: str
    """The task's name."""
    data: Dataset
    """The data set that has its examples."""
    question: str = ""
    """A text to put after each prompt."""
    sample: Count | None = None
    """If it is given, only this many examples are kept, drawn at random."""

    def examples(self, model: Model) -> list[Example]:
        model = continual(model)
        with model.asking(self.question), located(".data"):
            examples, closing = list(self.data.examples(model)), model.text.closing
        if any(example.prompt[-len(closing) :] != closing for example in examples):
            raise UserError("a task needs prompts and answers, as a table gives them.", ".data")
        # Not drawn from torch's generator, so that the sample is the same inside a concat.
        generator = random.Random(derive_seed(torch.initial_seed(), self.task))
        count = min(len(examples), self.sample or len(examples))
        rows = sorted(generator.sample(range(len(examples)), count))
        return [
            attrs.evolve(each, task=self.task, extra={**each.extra, "question": self.question})
            for each in (examples[row] for row in rows)
        ]


@register("dataset", "rnnlg")
class Rnnlg:
    """An RNNLG file (Wen et al., 2015): a dialogue act is the prompt, and its utterance the target.

    With `templates`, the rule-based utterance that stands beside each is a second example.

    Args:
        path: One of the published files.
        templates: Whether each act's rule-based utterance is a second example.
        limit: Only this many of the first rows are kept.
        max_length: A longer example is cut. By default, one over the model's limit is an error.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(
        self,
        path: Path,
        templates: bool = False,
        max_length: Count | None = None,
        limit: Count | None = None,
        encoding: str | None = None,
    ) -> None:
        self.max_length = max_length
        self.pairs: list[tuple[str, str]] = []
        for number, row in enumerate(islice(_rows(path, encoding), limit), 1):
            if not (isinstance(row, list) and len(row) == 3 and all(map(_is_text, row))):
                raise UserError(f"{path}, row {number} is not three texts. Correct or remove it.")
            act, utterance, template = row
            self.pairs.append((act, utterance.strip()))
            if templates:
                self.pairs.append((act, template.strip()))
        if not self.pairs:
            raise UserError(f"{path} has no rows.")

    def examples(self, model: Model) -> list[Example]:
        space = " " if model.text.joined else ""
        acts, utterances = zip(*self.pairs, strict=True)
        return model.text.encode(acts, [space + text for text in utterances], self.max_length)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _rows(path: Path, encoding: str | None) -> list[object]:
    try:
        lines = read_lines(path, encoding)
        rows = json.loads("\n".join("" if line.startswith("#") else line for line in lines))
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not an RNNLG file, a JSON list after comments: {error}"
        ) from error
    if not isinstance(rows, list):
        raise UserError(f"{path} is not an RNNLG file: its JSON is no list.")
    return rows
