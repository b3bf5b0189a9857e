"""Schema linking: which words of a question name a column or a table, or may be one's value."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum

from fw_parsing.spider import spelling
from fw_parsing.spider.schema import Schema
from fw_parsing.sql.question import Question, Splitter, is_number

_LONGEST_RUN = 5
STOP_WORDS = frozenset(
    """a about all an and any are as at be been by did do does each for from had has have how in is
    it its me not of on or than that the their them there these they this those to was were what
    when where which who whose with""".split()  # noqa: SIM905
)


class Link(IntEnum):
    """If a pair has several, the highest holds."""

    NONE = 0
    NUMBER = 1
    TIME = 2
    CELL = 3
    PARTIAL = 4
    EXACT = 5


def links(question: Question) -> dict[tuple[int, int], Link]:
    """By the nodes of a word, and of a column or a table."""
    found: dict[tuple[int, int], Link] = {}
    for word, name, link in (*_by_name(question), *_by_value(question)):
        pair = word, len(question.words) + name
        found[pair] = max(link, found.get(pair, Link.NONE))
    return found


def may_be_value(term: str) -> bool:
    return term not in STOP_WORDS and any(map(str.isalnum, term)) and not is_number(term)


def _by_name(question: Question) -> Iterator[tuple[int, int, Link]]:
    words, parts = question.words, _parts_of_names(question.schema, question.splitter)
    stems = tuple(map(_stem, words))
    for start in range(len(words)):
        for end in range(start + 1, min(start + _LONGEST_RUN, len(words)) + 1):
            for name, link in parts.get(stems[start:end], ()):
                yield from ((word, name, link) for word in range(start, end))


def _by_value(question: Question) -> Iterator[tuple[int, int, Link]]:
    schema, by_type = question.schema, {"number": Link.NUMBER, "time": Link.TIME}
    for word, term in enumerate(question.splitter.terms(question.text)):
        is_numeric, holders = is_number(question.words[word]), question.cells.get(term, ())
        for name, column in enumerate(schema.columns if is_numeric or holders else ()):
            if column in holders:
                yield word, name, Link.CELL
            elif is_numeric and schema.types[column] in by_type:
                yield word, name, by_type[schema.types[column]]


@functools.lru_cache(256)
def _parts_of_names(
    schema: Schema, splitter: Splitter
) -> dict[tuple[str, ...], list[tuple[int, Link]]]:
    """For each run of stems, the names that have it: columns by number, and then tables."""
    parts = defaultdict(list)
    for name, key in enumerate([*schema.columns, *schema.tables]):
        words = splitter.words(schema.readable[key].lower(), spelling.WORD)
        for start in range(len(words)):
            for end in range(start + 1, len(words) + 1):
                run = words[start:end]
                if run == words:
                    parts[tuple(map(_stem, run))].append((name, Link.EXACT))
                elif any(word not in STOP_WORDS and word[0].isalnum() for word in run):
                    parts[tuple(map(_stem, run))].append((name, Link.PARTIAL))
    return dict(parts)


def _stem(word: str) -> str:
    """The stemmer leaves short words alone, and so misses this commonest of plurals."""
    return "id" if word.lower() == "ids" else spelling.stem(word)
