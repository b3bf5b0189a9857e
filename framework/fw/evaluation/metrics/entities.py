"""Entities from their words' tags, by the rules of the CoNLL shared tasks."""

import re
from collections.abc import Iterable, Sequence

_TAG = re.compile(r"O|[BIESLU](-.+)?")
_SYNONYMS = {"L": "E", "U": "S"}


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether they are in a scheme such as IOB2 or BIOES, and not parts of speech or the like."""
    return all(map(_TAG.fullmatch, tags))


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The type, the first word and the last word of each. An I- tag may begin one."""
    found: list[tuple[str, int, int]] = []
    is_open = False
    for place, tag in enumerate(tags):
        part, _, kind = tag.partition("-")
        part = _SYNONYMS.get(part, part)
        if is_open and part in "IE" and kind == found[-1][0]:
            found[-1] = (kind, found[-1][1], place)
        elif part != "O":
            found.append((kind, place, place))
        is_open = part in "BI"
    return set(found)


def entity_counts(
    predictions: Sequence[Sequence[str]], references: Sequence[Sequence[str]]
) -> list[tuple[int, int]]:
    """For each sentence, the entities that are right, and the predicted and true ones together."""
    pairs = zip(map(entities, predictions), map(entities, references), strict=True)
    return [(len(ours & theirs), len(ours) + len(theirs)) for ours, theirs in pairs]


def entity_f1(predictions: Sequence[Sequence[str]], references: Sequence[Sequence[str]]) -> float:
    """Over all sentences' entities, from 0 to 1."""
    counts = entity_counts(predictions, references)
    total = sum(both for _, both in counts)
    return 2 * sum(right for right, _ in counts) / total if total else 0.0
