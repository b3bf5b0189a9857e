"""How a classifier reads a prompt with an answer: the one rule for training and using rewards."""

from collections.abc import Sequence

import attrs

from fw.core.examples import Example
from fw.core.labels import Labelled, LabelModel
from fw.core.text.chat_template import Message, Tools
from fw.core.text.format import TextFormat, chat_template


@attrs.frozen
class Answered:
    prompt: str | Sequence[Message]
    answer: str | Message
    """A message goes with messages, and a text with a text."""
    origin: str
    tools: Tools = None
    as_pair: bool | None = None
    """Whether two texts are read as a pair. By default only an encoder does so."""


def encode_answered(model: LabelModel, row: Answered, max_length: int | None) -> Example:
    """A conversation goes through the model's chat template, if it has one.

    Otherwise a causal model reads one text, and an encoder reads a pair of texts.
    """
    prompt, answer = row.prompt, row.answer
    if not isinstance(prompt, str) and not isinstance(answer, str) and _has_template(model):
        return _encode_conversation(model, [*prompt, answer], row, max_length)
    prompt = prompt if isinstance(prompt, str) else as_text(prompt)
    answer = answer if isinstance(answer, str) else answer["content"]
    if prompt and (model.reads_pairs if row.as_pair is None else row.as_pair):
        labelled = Labelled(prompt.strip(), answer.strip(), None, row.origin)
    else:
        labelled = Labelled(prompt + answer, None, None, row.origin)
    return model.encode_labelled([labelled], max_length)[0]


def as_text(messages: Sequence[Message]) -> str:
    return "".join(f"{message['content']}\n\n" for message in messages)


def _has_template(model: LabelModel) -> bool:
    return isinstance(model.text, TextFormat) and bool(model.text.tokenizer.chat_template)


def _encode_conversation(
    model: LabelModel, messages: Sequence[Message], row: Answered, max_length: int | None
) -> Example:
    text = chat_template(model.text).render(messages, row.tools)
    [tokens] = model.text.tokenize([text])
    kept = tokens[: model.text.limit(max_length)]
    return Example(kept, prompt_text=text, cut=len(tokens) - len(kept))
