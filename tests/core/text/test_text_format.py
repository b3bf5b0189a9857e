import functools

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

import fw
import fw.models
from fw.core import TextFormat
from fw.models.backbone.loading import byte_tokenizer


@functools.cache
def gpt2():
    return TextFormat(transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"))


def framed_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A <|endoftext|>", special_tokens=[("<s>", 257), ("<|endoftext|>", 256)]
    )
    return tokenizer


@given(st.text(" \naé£日.", min_size=1, max_size=8), st.text(" \naé£日.", max_size=8))
def test_targets_decode_to_the_answer_and_prompts_match_generation(prompt, target):
    [example] = gpt2().encode([prompt], [target])
    assert gpt2().decode(example.target) == target + "<|endoftext|>"
    assert gpt2().decode(example.prompt) == prompt
    assert [example.prompt] == gpt2().encode_prompts([prompt])


@pytest.mark.parametrize(
    ("joined", "prompt", "target", "kept"),
    [
        (True, "abc", "123", ("<s>abc", "123$", 0)),
        (True, "abcdefg", "12", ("<s>defg", "12$", 3)),
        (True, "a", "12345678", ("<s>a", "123456", 3)),
        (True, "abcdefg", "12345678", ("<s>efg", "1234", 9)),
        (False, "abcdefg", "123456789", ("<s>abcdef$", "<s>1234567", 4)),
        (False, "abcdef", "123456", ("<s>abcdef$", "<s>123456$", 0)),
    ],
)
def test_the_rule_for_cutting(joined, prompt, target, kept):
    text = TextFormat(framed_tokenizer(), joined)
    [example] = text.encode([prompt], [target], max_length=8)
    shown = [
        text.tokenizer.decode(ids).replace("<|endoftext|>", "$")
        for ids in (example.prompt, example.target)
    ]
    assert (*shown, example.cut) == kept


def test_an_empty_prompt_becomes_the_start_token():
    assert gpt2().encode_prompts([""]) == [(50256,)]


def test_a_limit_beyond_the_models_is_refused():
    with pytest.raises(fw.UserError, match="model's 8 positions"):
        TextFormat(byte_tokenizer(), max_length=8).encode(["a"], ["b"], 9)


@pytest.mark.parametrize("limit", [8, 20, 45, 60])
def test_several_turns_are_cut_to_the_limit(limit):
    between = [(10, (5,) * 12), (20, (6,) * 13)]
    example = fw.Example([1] * 18, [2] * 30, between=between)
    fitted = fw.models.text_format("bytes").fit(example, limit)
    assert len(fitted) <= limit and fitted.cut == 73 - len(fitted)
    assert limit < 28 or fitted.tokens == example.tokens[: len(fitted)]
