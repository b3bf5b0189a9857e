"""The SQL parser's tokens: a prompt is a graph of nodes, and a target is a list of actions.

A prompt carries its schema, as tokens for the model and as text for printing. So evaluators,
decoders and `fw generate` need to know nothing of databases.
"""

import zlib
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import attrs

from fw import Example, UserError
from fw.core import TextProtocol, Tokens
from fw_parsing.spider import spelling
from fw_parsing.spider.query import parse
from fw_parsing.spider.schema import COLUMN_TYPES
from fw_parsing.spider.syntax import Unparsable
from fw_parsing.sql import grammar, linking
from fw_parsing.sql.actions import to_actions
from fw_parsing.sql.graph import MARK, Graph
from fw_parsing.sql.printing import to_sql
from fw_parsing.sql.question import Question, Splitter

MAX_NODES, MAX_ACTIONS = 4096, 256
HASHED_WORDS = 4096
"""Without a pretrained encoder, a word's vector is found by a hash of its stem."""
NO_TARGET = (grammar.END,)
_SPECIAL_PIECES = 3
"""In a pass of the encoder: its start, and the separators after the question and after a name."""


@attrs.frozen(slots=False, eq=False)
class SqlFormat(TextProtocol):
    piece_tokenizer: Any
    positions: int | None
    """Of the pretrained encoder."""
    with_links: bool
    joined: bool = False
    splitter: Splitter = attrs.field(factory=Splitter)
    first_state: grammar.State = grammar.START
    _pieces: dict[str, list[int]] = attrs.field(factory=dict, init=False)

    @property
    def end(self) -> int:
        return grammar.END

    def get_vocab(self) -> Mapping[str, int]:
        return grammar.RULE_IDS

    def room_after(self, prompt: Tokens) -> int:
        return MAX_ACTIONS

    def tokenize(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        """Only the name of a rule is a token, as for a decoder's `banned_tokens`."""
        for text in texts:
            if text not in grammar.RULE_IDS:
                raise UserError(f"{text!r} is no rule of the grammar: {', '.join(grammar.RULES)}.")
        return [(grammar.RULE_IDS[text],) for text in texts]

    def decode(self, tokens: Sequence[int], prompt: str = "") -> str:
        if tuple(tokens) == NO_TARGET:
            return ""
        question = Question.from_prompt(prompt, self.splitter)
        if tokens and tokens[0] == MARK:
            return f"{question.text} | {question.schema.database} "
        return to_sql(tokens, question, self.first_state)

    def unknown_share(self, example: Example) -> float:
        """Of the question, since a schema is often in English whatever the language."""
        if self.piece_tokenizer is None:
            return 0
        graph = Graph.from_tokens(example.prompt)
        pieces = graph.pieces[: sum(graph.piece_counts[: len(graph.nodes.words)])]
        return pieces.count(self.piece_tokenizer.unk_token_id) / len(pieces)

    def encode_prompts(self, texts: Sequence[str]) -> list[Tokens]:
        return [
            self._graph(Question.from_prompt(t, self.splitter)).as_tokens() if t else (MARK,)
            for t in texts
        ]

    def encode(
        self, prompts: Sequence[str], targets: Sequence[str], max_length: int | None = None
    ) -> list[Example]:
        """A query that the grammar lacks gets the weight 0, with the reason in `extra`."""
        if max_length:
            raise UserError(
                "this parser never cuts a question or a schema. Remove it.", ".max_length"
            )
        # A parser of format 1, which has no wildcards, keeps its targets, so that it resumes.
        examples, scoped = [], self.first_state.wildcards
        for prompt, sql in zip(prompts, targets, strict=True):
            question = Question.from_prompt(prompt, self.splitter)
            example = Example(self._graph(question).as_tokens(), NO_TARGET, prompt, sql)
            try:
                query = parse(sql, question.schema, scoped) if sql else None
                actions = to_actions(query, question, self.first_state) if query else NO_TARGET
                examples.append(attrs.evolve(example, target=actions))
            except Unparsable as reason:
                examples.append(
                    attrs.evolve(example, weight=0, extra={"inexpressible": str(reason)})
                )
        return examples

    def _graph(self, question: Question) -> Graph:
        schema, nodes = question.schema, question.nodes
        names = [schema.readable[key] for key in (*schema.columns, *schema.tables)]
        pieces = list(map(self._pieces_of, [*question.words, *names]))
        self._check_size(question, list(map(len, pieces)))
        columns = {column: number for number, column in enumerate(schema.columns)}
        tables = {table: number for number, table in enumerate(schema.tables)}
        links = linking.links(question) if self.with_links else {}
        return Graph(
            counts=list(map(len, nodes)),
            piece_counts=list(map(len, pieces)),
            pieces=list(chain.from_iterable(pieces)),
            column_tables=[tables[table] for table in schema.columns.values()],
            column_types=[COLUMN_TYPES.index(schema.types[column]) for column in columns],
            primary_keys=[columns[column] for column in schema.primary_keys],
            foreign_keys=[columns[column] for key in schema.foreign_keys for column in key],
            links=[number for pair, link in sorted(links.items()) for number in (*pair, int(link))],
        )

    def _check_size(self, question: Question, sizes: Sequence[int]) -> None:
        words, database = len(question.words), question.schema.database
        if not words:
            raise UserError("the question is empty.")
        if not question.schema.size:
            raise UserError(f'the database "{database}" has no columns to ask about.')
        if len(sizes) > MAX_NODES:
            raise UserError(
                f"with the question, {database} has {len(sizes):,} words, columns and tables, "
                f"and the parser takes {MAX_NODES:,}. Ask a copy with fewer tables."
            )
        needed = sum(sizes[:words]) + max(sizes[words:]) + _SPECIAL_PIECES
        if self.positions and needed > self.positions:
            raise UserError(
                f"the question {question.text[:40]!r} and the schema's longest name need {needed} "
                f"positions, and the encoder has {self.positions}. Shorten the question."
            )

    def _pieces_of(self, text: str) -> list[int]:
        if text not in self._pieces:
            if self.piece_tokenizer is None:
                stems = map(spelling.stem, self.splitter.words(text, spelling.WORD) or [""])
                self._pieces[text] = [zlib.crc32(each.encode()) % HASHED_WORDS for each in stems]
            else:
                options = {"add_special_tokens": False, "split_special_tokens": True}
                ids = self.piece_tokenizer(f" {text}", **options, verbose=False)["input_ids"]
                self._pieces[text] = ids or [self.piece_tokenizer.unk_token_id]
        return self._pieces[text]
