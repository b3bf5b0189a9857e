import random

import pytest
import transformers

from fw.core import TextFormat
from fw.core.text import long_texts

WORDS = [
    "the",
    "tokenizer's",
    "1234567",
    "é",
    "汉字",
    "🧪",
    "<|endoftext|>",
    "</s>",
    "...",
    "\n\n",
    "  ",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", "google-t5/t5-small", "distilbert/distilbert-base-uncased"]
)
def test_pieces_give_the_tokens_of_the_whole_text(name, monkeypatch):
    monkeypatch.setattr(long_texts, "_MAX_CHARACTERS", 6000)
    monkeypatch.setattr(long_texts, "_PIECE", 2500)
    chance, tokenizer = random.Random(0), transformers.AutoTokenizer.from_pretrained(name)
    spaced, unspaced = (gap.join(chance.choices(WORDS, k=8000)) for gap in (" ", ""))
    texts = [spaced, "a", unspaced, "汉字漢" * 5000, spaced[:3001] + "a" * 9001 + spaced[:9000]]
    expected = [tuple(tokenizer(text, add_special_tokens=False)["input_ids"]) for text in texts]
    assert TextFormat(tokenizer).tokenize(texts) == expected

    def tokenize(some):
        assert sum(map(len, some)) < 10_000
        return list(map(tuple, tokenizer(some, add_special_tokens=False)["input_ids"]))

    assert long_texts.tokenize_in_pieces(tokenize, [spaced]) == expected[:1]
