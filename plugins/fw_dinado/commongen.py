"""CommonGen (Lin et al., 2020): sets of concepts, and sentences that use them."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from fw import Example, Model, UserError, register
from fw.config import Count, HubName, Natural
from fw.data import Format, Row, read_hub, read_lines, read_rows

Pair = tuple[str, str]
"""A set's concepts, joined by spaces, and one of its sentences or nothing."""


@register("dataset", "commongen")
class CommonGen:
    """Prompts such as `dog run =`, from a file of `concepts`, a `table`, or the `hub`.

    `sentences` has a line for each line of `concepts`; `references` has a group of lines, ended by
    a blank one. A table or hub split has the columns `concepts` and `target`. `limit` keeps the
    first sets after `skip` of them, and `shuffle_seed` shuffles them before that.
    `conditional: false` gives the bare sentences, for domain adaptation.

    Args:
        concepts: A file with a set of concepts on each line.
        sentences: A file with a sentence for each line of `concepts`.
        references: A file with a group of sentences for each set, and a blank line after each
            group.
        table: A table with the columns `concepts` and `target`.
        conditional: Whether each sentence has its concepts as its prompt.
        limit: Only this many of the first sets are kept, after `shuffle_seed` and `skip`.
        shuffle_seed: If it is given, the sets are shuffled with this seed first.
        skip: This many of the first sets are left out.
        format: The files' format. By default their content and their names tell.
        quotes: Whether double quotes enclose cells, or are text. By default the file tells.
        hub: The name of a data set that the `datasets` library loads, in the place of files.
        split: The split of that data set. By default it is `train`.
        max_length: A longer example is cut. By default, one over the model's limit is an error.
        encoding: The files' text encoding, such as `cp1252`, if it is not Unicode.
    """

    def __init__(
        self,
        concepts: Path | None = None,
        sentences: Path | None = None,
        references: Path | None = None,
        table: Path | None = None,
        format: Format | None = None,
        quotes: bool | None = None,
        hub: HubName | None = None,
        split: str | None = None,
        conditional: bool = True,
        limit: Count | None = None,
        shuffle_seed: Natural | None = None,
        max_length: Count | None = None,
        encoding: str | None = None,
        skip: Natural = 0,
    ) -> None:
        if sum(source is not None for source in (concepts, table, hub)) != 1:
            raise UserError("give exactly one of concepts, table and hub.")
        if (sentences and references) or ((sentences or references) and not concepts):
            raise UserError("give at most one of sentences and references, beside concepts.")
        if split and not hub:
            raise UserError("only the hub has splits. Remove it.", ".split")
        if concepts:
            pairs = _from_lines(concepts, sentences, references, encoding)
        elif table:
            wanted = ["concepts", "target"]
            rows = read_rows(table, format, quotes=quotes, wanted=wanted, encoding=encoding)
            pairs = _from_rows(rows)
        else:
            pairs = _from_rows(read_hub(hub or "", split, encoding=encoding))
        self.pairs = _choose_sets(list(pairs), skip, limit, shuffle_seed)
        self.conditional, self.max_length = conditional, max_length
        if not conditional and not all(sentence for _, sentence in self.pairs):
            raise UserError("this needs a sentence for every set.", ".conditional")

    def examples(self, model: Model) -> list[Example]:
        prompts = [f"{concepts} =" if self.conditional else "" for concepts, _ in self.pairs]
        targets = [sentence and f" {sentence}" for _, sentence in self.pairs]
        return model.text.encode(prompts, targets, self.max_length)


def _choose_sets(pairs: list[Pair], skip: int, limit: int | None, seed: int | None) -> list[Pair]:
    sets = list(dict.fromkeys(concepts for concepts, _ in pairs))
    if seed is not None:
        sets = [sets[index] for index in np.random.default_rng(seed).permutation(len(sets))]
    if skip and skip >= len(sets):
        raise UserError(f"there are only {len(sets)} sets. Lower it.", ".skip")
    places = {concepts: place for place, concepts in enumerate(sets[skip:][:limit])}
    kept = [pair for pair in pairs if pair[0] in places]
    return kept if seed is None else sorted(kept, key=lambda pair: places[pair[0]])


def _nonblank_lines(path: Path, encoding: str | None) -> list[str]:
    lines = [line.strip() for line in read_lines(path, encoding)]
    while lines and not lines[-1]:
        lines.pop()
    if not lines or "" in lines:
        number = lines.index("") + 1 if lines else 1
        raise UserError(
            f"{path}:{number} is blank. Fill it in or remove it. "
            "A file with groups of sentences is given as references."
        )
    return lines


def _from_lines(
    concepts: Path, sentences: Path | None, references: Path | None, encoding: str | None
) -> Iterator[Pair]:
    sets = [" ".join(line.split()) for line in _nonblank_lines(concepts, encoding)]
    groups = [[""] for _ in sets]
    if sentences:
        groups = [[line] for line in _nonblank_lines(sentences, encoding)]
    elif references:
        lines = [line.strip() for line in read_lines(references, encoding)]
        groups = [list(group) for filled, group in groupby(lines, bool) if filled]
    if len(groups) != len(sets):
        raise UserError(
            f"{concepts} has {len(sets)} lines, but {sentences or references} has {len(groups)} "
            f"{'lines' if sentences else 'groups of lines'}. Give one for each."
        )
    return ((each, text) for each, group in zip(sets, groups, strict=True) for text in group)


def _from_rows(rows: Iterable[Row]) -> Iterator[Pair]:
    first_with: dict[bool, Row] = {}
    for row in rows:
        concepts, target = row["concepts"], row["target"] or ""
        if isinstance(concepts, str):  # a CSV file holds the list as it prints
            listed = concepts.strip().startswith("[")
            quoted = [text for _, text in re.findall(r"""(['"])(.*?)\1""", concepts)]
            concepts = quoted if listed else concepts.replace(",", " ").split()
        is_list = isinstance(concepts, list) and concepts
        if not is_list or not all(isinstance(each, str) for each in [*concepts, target]):
            raise UserError(
                f"{row.origin} needs a list of words as concepts, and a text as target."
            )
        first_with.setdefault(bool(target.strip()), row)
        if len(first_with) == 2:
            raise UserError(
                f"{first_with[False].origin} has an empty target. Fill it in or remove the row."
            )
        yield " ".join(" ".join(concepts).split()), target.strip()
