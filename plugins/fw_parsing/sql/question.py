"""A question on a database, and the prompt text that carries both."""

import functools
import json
import re
from collections.abc import Mapping, Sequence

import attrs
import regex

from fw import UserError
from fw_parsing.spider import spelling
from fw_parsing.spider.schema import Schema
from fw_parsing.sql.grammar import Nodes

_THOUSANDS = r"[1-9][0-9]{0,2}(?:,[0-9]{3})+"
# With a leading zero it is a code, which a number would not find.
_NUMBER = re.compile(rf"-?(?:(?:{_THOUSANDS}|0|[1-9][0-9]{{0,17}})(?:\.[0-9]+)?|\.[0-9]+)")
WORD = re.compile(
    rf"(?<![\w.,-]){_NUMBER.pattern}(?![-./:@]?\w)|[A-Z]'[A-Z]\w+|{spelling.WORD.pattern}"
)
"""It keeps -5, 10,000 and O'Brien whole, since a value is a span of whole words."""
_RANGE = re.compile(rf"(?<![-\w.,/:@])({_NUMBER.pattern})-({_NUMBER.pattern})(?![-.,/:@]?\w)")
# Korean has spaces, but none between a value and its particle. The last is Thai and its kin.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Line_Break=Complex_Context}]"
)
_IN_NUMBERS = {ord(each) + 0xFEE0: each for each in "0123456789.-"} | {ord("\N{MINUS SIGN}"): "-"}
_SIGN_AND_CURRENCY = regex.compile(r"(?<![\w.,-])-(\p{Currency_Symbol})(?=\.?[0-9])")


@attrs.frozen
class Splitter:
    """Finds the words of questions, names and cells."""

    fine: bool = True
    """Whether each end of `20-30` is a word, and each character of a script such as Chinese."""

    def spans(self, text: str, word: re.Pattern[str] = WORD) -> list[tuple[int, int]]:
        return self._spans(self._masked(self.spelled(text)), word)

    def words(self, text: str, word: re.Pattern[str] = WORD) -> list[str]:
        spelled = self.spelled(text)
        return [spelled[start:end] for start, end in self._spans(self._masked(spelled), word)]

    def terms(self, text: str) -> list[str]:
        """For each word, what it is looked up as among cells: a part of `555-1234` as the whole."""
        spelled = self.spelled(text)
        masked = self._masked(spelled)
        ranges = _RANGE.finditer(masked) if self.fine else ()
        wholes = {place: each[0] for each in ranges for place in range(*each.span())}
        spans = self._spans(masked, WORD)
        return [wholes.get(start, spelled[start:end]).lower() for start, end in spans]

    def spelled(self, text: str) -> str:
        """As long as `text`, with numbers in ASCII, and the sign of `-$80` beside its digits."""
        return _SIGN_AND_CURRENCY.sub(r"\1-", text.translate(_IN_NUMBERS)) if self.fine else text

    def _masked(self, spelled: str) -> str:
        """A symbol is a word by itself, and ends a number."""
        return _UNSPACED.sub("#", spelled) if self.fine else spelled

    def _spans(self, masked: str, word: re.Pattern[str]) -> list[tuple[int, int]]:
        parted = _RANGE.sub(r"\1#\2", masked) if self.fine else masked
        return [match.span() for match in word.finditer(parted)]


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def _on_one_line(text: str) -> str:
    return " ".join(text.replace("\0", " ").split())


@attrs.frozen(slots=False)
class Question:
    text: str = attrs.field(converter=_on_one_line)
    schema: Schema
    cells: Mapping[str, Sequence[str]] = attrs.field(factory=dict)
    """For some of its words' terms, the columns that have them in a cell."""
    splitter: Splitter = Splitter()

    @functools.cached_property
    def words(self) -> list[str]:
        return self.splitter.words(self.text)

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        return self.splitter.spans(self.text)

    @functools.cached_property
    def nodes(self) -> Nodes:
        return Nodes.counted(len(self.words), self.schema.size, len(self.schema.tables))

    def span(self, first: int, last: int) -> str:
        if first == last:
            return self.words[first]
        return self.text[self._spans[first][0] : self._spans[last][1]]

    def as_prompt(self) -> str:
        """Three lines: the question, and as JSON its cells and its schema."""
        return "\n".join([self.text, json.dumps(self.cells), _schema_line(self.schema)])

    @classmethod
    def from_prompt(cls, prompt: str, splitter: Splitter) -> "Question":
        try:
            text, cells, schema = prompt.split("\n")
            return cls(text, _read_schema(schema), json.loads(cells), splitter)
        except (ValueError, TypeError):
            raise UserError(
                "this parser answers a question about a database, and the prompt has no schema. "
                "Give fw generate --database FILE, or read the data with name: 'spider'."
            ) from None


@functools.lru_cache(256)
def _schema_line(schema: Schema) -> str:
    return json.dumps(attrs.asdict(schema) | {"stand_ins": {}}, ensure_ascii=False)


@functools.lru_cache(256)
def _read_schema(line: str) -> Schema:
    return Schema(**json.loads(line))
