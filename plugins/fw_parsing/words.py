"""The parser's tokens: whole words, which it either generates or copies from the prompt."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import attrs

from fw import Example
from fw.core import TextFormat, Tokens

END, UNKNOWN = 0, 1
_SPECIAL = ["<end>", "<unknown>"]
_PIECE = 2**32


@attrs.frozen(slots=False)
class Vocabulary:
    """Ids run through the special tokens, `generated`, the `slots`, and then `read`.

    A slot stands for the word that first occurs at that position of the prompt.
    """

    slots: int
    generated: Sequence[str] = ()
    """The words that the parser can write without copying."""
    read: Sequence[str] = ()
    """Further words that have an embedding in the encoder."""

    @property
    def first_slot(self) -> int:
        return len(_SPECIAL) + len(self.generated)

    @property
    def embeddings(self) -> int:
        return self.first_slot + len(self.read)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {
            **{word: id_ for id_, word in enumerate(self.read, self.first_slot + self.slots)},
            **{word: id_ for id_, word in enumerate(self.generated, len(_SPECIAL))},
        }

    def get_vocab(self) -> dict[str, int]:
        """As a `transformers` tokenizer has it."""
        return self.ids

    def word(self, id_: int, prompt: Sequence[str]) -> str:
        if id_ < self.first_slot:
            return _SPECIAL[id_] if id_ < len(_SPECIAL) else self.generated[id_ - len(_SPECIAL)]
        slot = id_ - self.first_slot
        if slot >= self.slots:
            return self.read[slot - self.slots]
        return prompt[slot] if slot < len(prompt) else _SPECIAL[UNKNOWN]

    def embedding_row(self, id_: int) -> int:
        if id_ < self.first_slot:
            return id_
        return id_ - self.slots if id_ >= self.first_slot + self.slots else UNKNOWN

    def outputs(self, prompt: Sequence[int]) -> list[int]:
        """For each word of a prompt, the id that copying it gives."""
        slots: dict[int, int] = {}
        return [
            id_ if id_ < self.first_slot else slots.setdefault(id_, self.first_slot + position)
            for position, id_ in enumerate(prompt)
        ]


def split_prompt(prompt: Tokens) -> tuple[list[int], list[int], list[int]]:
    """Its words' ids and, for a pretrained encoder, its pieces and each one's word."""
    words: list[int] = []
    pieces, owners = [], []
    for token in prompt:
        piece, word = divmod(token, _PIECE)
        if word != UNKNOWN:
            words.append(word)
        if piece:
            pieces.append(piece - 1)
            owners.append(len(words) - 1)
    return words, pieces, owners


@attrs.frozen(slots=False)
class WordFormat(TextFormat):
    """Words are what spaces separate, and `tokenizer` is a `Vocabulary`.

    With a pretrained encoder a prompt has one token for each word piece. Its high bits hold the
    piece, and its low bits the word that begins there, or else UNKNOWN, which no prompt needs.
    """

    piece_tokenizer: Any = None
    has_vocabulary: bool = False
    _pieces: dict[str, list[int]] = attrs.field(factory=dict, init=False)

    unwritable_advice = (
        "They are in neither their prompt nor its vocabulary, and count as <unknown>."
    )

    @property
    def end(self) -> int:
        return END

    @property
    def start(self) -> int:
        return END

    def tokenize(self, texts: Sequence[str], plain: bool = False) -> list[Tokens]:
        return [tuple(self.tokenizer.ids.get(w, UNKNOWN) for w in text.split()) for text in texts]

    def decode(self, tokens: Sequence[int], prompt: str = "") -> str:
        ids = (token % _PIECE for token in tokens if token < _PIECE or token % _PIECE != UNKNOWN)
        words = prompt.split()
        return " ".join(self.tokenizer.word(id_, words) for id_ in ids)

    def encode_prompts(self, texts: Sequence[str]) -> list[Tokens]:
        vocabulary, prompts = self.tokenizer, []
        for text in texts:
            slots: dict[str, int] = {}
            tokens: list[int] = []
            for position, word in enumerate(text.split()):
                slot = slots.setdefault(word, vocabulary.first_slot + position)
                tokens += self._tokens(vocabulary.ids.get(word, slot), word)
            prompts.append((*tokens, *self._tokens(END, None)))
        return prompts

    def encode(
        self, prompts: Sequence[str], targets: Sequence[str], max_length: int | None = None
    ) -> list[Example]:
        limit, vocabulary = self.limit(max_length), self.tokenizer
        assert limit is not None
        examples = []
        for whole, text, answer in zip(self.encode_prompts(prompts), prompts, targets, strict=True):
            prompt = whole if len(whole) <= limit else whole[: limit - 1] + whole[-1:]
            outputs = vocabulary.outputs(split_prompt(prompt)[0][:-1])
            copies = dict(zip(text.split(), outputs, strict=False))  # fewer if it was cut
            target = []
            for word in answer.split():
                id_ = copies.get(word) or vocabulary.ids.get(word, UNKNOWN)
                known = word in copies or UNKNOWN < id_ < vocabulary.first_slot
                target.append(id_ if known else UNKNOWN)
            cut = len(whole) - len(prompt) + max(0, len(target) + 1 - limit)
            examples.append(Example(prompt, [*target, END][:limit], text, answer, cut=cut))
        return examples

    def unwritable(self, example: Example) -> list[str]:
        pairs = zip(example.target_text.split(), example.target, strict=False)
        return [word for word, id_ in pairs if id_ == UNKNOWN and self.has_vocabulary]

    def _tokens(self, id_: int, word: str | None) -> list[int]:
        if self.piece_tokenizer is None:
            return [id_]
        pieces = [self.piece_tokenizer.sep_token_id] if word is None else self._pieces_of(word)
        return [(piece + 1) * _PIECE + (UNKNOWN if n else id_) for n, piece in enumerate(pieces)]

    def _pieces_of(self, word: str) -> list[int]:
        if word not in self._pieces:
            # Names such as song_id are read as the words that they are made of.
            spelled = " " + (word.replace("_", " ").strip() or word)
            ids = self.piece_tokenizer(spelled, add_special_tokens=False)["input_ids"]
            self._pieces[word] = ids or [self.piece_tokenizer.unk_token_id]
        return self._pieces[word]
