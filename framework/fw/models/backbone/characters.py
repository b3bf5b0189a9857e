"""Characters that a tokenizer cannot write, as T5's cannot write a line break or "<"."""

import json
from collections.abc import Iterable
from typing import Any

import tokenizers
import transformers

from fw.core import Example, TextFormat

BREAKS = ("\t", "\n", "\r")
_RARE = "\U0001d11e"


def is_lossless(text: TextFormat) -> bool:
    """As a tokenizer with a token for each byte is."""
    return all(_comes_back(text, each) for each in (*BREAKS, _RARE))


def missing_characters(text: TextFormat, examples: Iterable[Example]) -> list[str]:
    """Those of the targets that become the unknown token, and line breaks and tabs that vanish."""
    written, unknown = set[str](), set[str]()
    for example in examples:
        for each in (example, *example.variants.values()):
            written.update(each.target_text)
            unknown.update(*text.unwritable(each))
    tokenizer = text.tokenizer
    if tokenizer.is_fast and (normalizer := tokenizer.backend_tokenizer.normalizer):
        unknown = {part for each in unknown for part in normalizer.normalize_str(each).strip()}
    # A word may be unknown although its letters are not, and a letter's token would split others.
    unknown -= set().union(*tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys())
    found = [each for each in unknown if text.unknown_token_id in text.tokenize([each])[0]]
    found += [each for each in BREAKS if each in written and not _comes_back(text, each)]
    return sorted(found)


def keeping_spaces(tokenizer: Any) -> Any:
    """SentencePiece drops the spaces before an added token, and makes one up after it.

    The result does neither. It has the plain class, since a family's own would undo the change when
    it is loaded. So a tokenizer whose class switches between languages stays as it is.
    """
    if not tokenizer.is_fast or "src_lang" in tokenizer.init_kwargs:
        return tokenizer
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    if (parts["decoder"] or {}).get("type") != "Metaspace":
        return tokenizer
    old = parts["normalizer"] or {"normalizers": []}
    steps = [each for each in old.get("normalizers", [old]) if not _drops_spaces(each)]
    # White space that has no token of its own is still one space.
    other_space = {"type": "Replace", "pattern": {"Regex": r"\s*[^\S ]\s*"}, "content": " "}
    parts["normalizer"] = {"type": "Sequence", "normalizers": [other_space, *steps]}
    parts["pre_tokenizer"] = parts["decoder"] | {"prepend_scheme": "first"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(json.dumps(parts)),
        name_or_path=tokenizer.name_or_path,
        chat_template=tokenizer.chat_template,
        model_max_length=tokenizer.model_max_length,
        model_input_names=tokenizer.model_input_names,
        extra_special_tokens=tokenizer.extra_special_tokens,
        **tokenizer.special_tokens_map,
    )


def _drops_spaces(step: dict[str, Any]) -> bool:
    return step["type"] == "Strip" or step.get("pattern") == {"Regex": " {2,}"}


def _comes_back(text: TextFormat, character: str) -> bool:
    return character in text.tokenizer.decode(list(text.tokenize([f"a{character}a"])[0]))
