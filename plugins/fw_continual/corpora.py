"""Reading RNNLG and SciTLDR, and what all the published tasks' data sets share."""

import json
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from fw import Example, Model, UserError, register
from fw.config import Count
from fw.data import Row, parsed_cell, read_lines, read_rows


class Pair(NamedTuple):
    prompt: str
    target: str
    extra: Mapping[str, Any] = {}


class Corpus:
    """Prompts and targets that were read from `path`."""

    def __init__(self, path: Path, pairs: Sequence[Pair], max_length: int | None) -> None:
        if not pairs:
            raise UserError(f"{path} has no rows.")
        self.pairs, self.max_length = pairs, max_length

    def examples(self, model: Model) -> list[Example]:
        space = " " if model.text.joined else ""
        prompts, targets, extras = zip(*self.pairs, strict=True)
        encoded = model.text.encode(prompts, [space + each for each in targets], self.max_length)
        return [
            attrs.evolve(example, extra={**example.extra, **extra})
            for example, extra in zip(encoded, extras, strict=True)
        ]


@register("dataset", "rnnlg")
class Rnnlg(Corpus):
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
        pairs = []
        for number, row in enumerate(islice(_rnnlg_rows(path, encoding), limit), 1):
            if not (_are_texts(row) and len(row) == 3):
                raise UserError(f"{path}, row {number} is not three texts. Correct or remove it.")
            act, utterance, template = row
            pairs.append(Pair(act, utterance.strip()))
            if templates:
                pairs.append(Pair(act, template.strip()))
        super().__init__(path, pairs, max_length)


@register("dataset", "scitldr")
class SciTldr(Corpus):
    """A SciTLDR file (Cachola et al., 2020): an abstract is the prompt, and a summary the target.

    Each of a paper's summaries is an example, so a generated one is scored against them all.

    Args:
        path: One of the published files.
        limit: Only this many of the first papers are read.
        max_length: A longer example is cut. By default, one over the model's limit is an error.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(
        self,
        path: Path,
        limit: Count | None = None,
        max_length: Count | None = None,
        encoding: str | None = None,
    ) -> None:
        pairs = []
        for row in islice(read_rows(path, encoding=encoding), limit):
            abstract = " ".join(" ".join(_texts(row, "source")).split())
            pairs += [Pair(abstract, summary.strip()) for summary in _texts(row, "target")]
        super().__init__(path, pairs, max_length)


def _texts(row: Row, column: str) -> list[str]:
    cell = parsed_cell(row, column)
    texts: list[str] = [cell] if isinstance(cell, str) else cell
    if not _are_texts(texts):
        raise UserError(f"{row.origin} needs a text, or a list of texts, as its {column}.")
    return texts


def _are_texts(value: Any) -> bool:
    is_filled = isinstance(value, list) and bool(value)
    return is_filled and all(isinstance(each, str) and each.strip() for each in value)


def _rnnlg_rows(path: Path, encoding: str | None) -> list[Any]:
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
