"""A tokenizer's chat template, and what trying it shows: where a reply begins, and how it ends.

It is rendered up to each turn, with and without the reply, and the difference is what is scored.
So a template needs no marks, and one that rewrites earlier turns shows itself.
"""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from fw.config import UserError
from fw.core.examples import Tokens
from fw.core.text.prefixes import common_length

Message = Mapping[str, Any]
Frame = Callable[[Tokens, Tokens], tuple[Tokens, Tokens]]
Tools = Sequence[Mapping[str, Any]] | None

_MARK = "Qx7MARK7xQ"
_THINK, _END_THINK = "<think>", "</think>"
_ASKED = {"role": "user", "content": "a"}
_WORD = re.compile(r"\w+")
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ANOTHER = "or give the model another chat_template"


class Turn(NamedTuple):
    prompt: Tokens
    """What the model reads when it writes this turn."""
    reply: Tokens
    """Up to and with the token that ends it."""
    loses_text: bool
    """Whether the template leaves a part of it out, such as its reasoning."""


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        tokenize: Callable[[Sequence[str]], list[Tokens]],
        frame: Frame,
        today: str,
    ) -> None:
        """`today` is the date for a template that writes one."""
        if not getattr(tokenizer, "chat_template", None):
            raise UserError(
                "the model has no chat template. Use an instruction-tuned one, or train this one "
                "in an experiment that gives it chat_template: a .jinja file, or another tokenizer."
            )
        self._tokenizer, self._tokenize, self._frame = tokenizer, tokenize, frame
        self._today = datetime.date.fromisoformat(today)

    def render(self, messages: Sequence[Message], tools: Tools = None, ask: bool = False) -> str:
        """With `ask`, it ends in the header of the assistant's next turn."""
        try:
            try:
                return self._apply(messages, tools, ask)
            except TypeError:  # some templates take the arguments of a call as JSON text
                return self._apply(list(map(_with_arguments_as_text, messages)), tools, ask)
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            raise UserError(
                f"the chat template refuses it ({error}). Change the conversation, {_ANOTHER}."
            ) from error

    def prompt(self, messages: Sequence[Message], tools: Tools = None) -> Tokens:
        return self._frame(self._tokenize([self._checked_prompt(messages, tools)])[0], ())[0]

    def turn(self, messages: Sequence[Message], number: int, tools: Tools = None) -> Turn:
        """The assistant's message of that number, after those before it."""
        before, own = messages[:number], messages[number]
        asked = self._checked_prompt(before, tools)
        whole = self._up_to_end([*before, own], tools)
        prompt, tokens = self._tokenize([asked, whole])
        if whole.startswith(asked):
            start = common_length(prompt, tokens)  # a token that spans both belongs to the reply
            prompt, reply, text = tokens[:start], tokens[start:], whole[len(asked) :]
        else:
            reply, text = self._rewritten_reply(before, own, tools)
        _check_calls(own, text)
        if own["content"].strip() and _MARK not in self.render([*before, _marked(own)], tools):
            raise _dropping("the assistant's text")
        if asked.rstrip().endswith(_THINK) and _END_THINK not in text:
            # As DeepSeek-R1's, it opens a block when it generates, and writes a reply without one.
            block = _closed_reasoning(own) + (
                "" if self._tokenizer.decode(reply).startswith("\n") else "\n\n"
            )
            reply, text = self._tokenize([block])[0] + reply, block + text
        if not self._closing.strip():
            reply += self._next_header(messages[: number + 2], tools, whole)
        said = " ".join(own.get(key) or "" for key in ("content", "reasoning_content", "thinking"))
        is_kept = all(word in asked[-50:] + text for word in set(_WORD.findall(said)))
        return Turn(*self._frame(prompt, reply), loses_text=not is_kept)

    @cached_property
    def end(self) -> int | None:
        """The token that ends an assistant's turn, if there is one."""
        try:
            last, followed = self._tokenize([self._closing, self._after_mark([_ASKED])])
        except UserError:  # it is told when the template is used
            return None
        if self._tokenizer.eos_token_id in last[: common_length(last, followed)]:
            return int(self._tokenizer.eos_token_id)
        closing = last if self._closing.strip() else followed
        return next((token for token in closing if token in self._added), None)

    def _apply(self, messages: Sequence[Message], tools: Tools, ask: bool) -> str:
        text: str = self._tokenizer.apply_chat_template(
            list(messages),
            tools=tools or None,
            add_generation_prompt=ask,
            tokenize=False,
            chat_template=self._dated(self._tokenizer.get_chat_template(None, tools or None)),
        )
        return text

    def _dated(self, template: str) -> str:
        return _DATE.sub(lambda call: json.dumps(self._today.strftime(call[2])), template)

    def _checked_prompt(self, messages: Sequence[Message], tools: Tools) -> str:
        if not messages:
            raise UserError("it begins with the assistant. Put a user or system message first.")
        text = self.render(messages, tools, ask=True)
        for tool in tools or ():
            if (name := tool.get("function", tool).get("name", "")) not in text:
                raise _dropping(f'the tool "{name}"')
        if tools and text == self.render(messages, None, ask=True):
            raise _dropping("the tools")
        # A template may leave out the assistant's old reasoning, but none of the others' texts.
        marked = [
            m if m["role"] == "assistant" or not m["content"] else _marked(m, number)
            for number, m in enumerate(messages)
        ]
        shown = self.render(marked, tools, ask=True)
        for message, tried in zip(messages, marked, strict=True):
            _check_calls(message, text)
            if tried is not message and tried["content"] not in shown:
                raise _dropping(f"a {message['role']} message")
        return text

    def _up_to_end(self, messages: Sequence[Message], tools: Tools) -> str:
        """Without what follows the token that ends the last turn, such as a line break."""
        text = self.render(messages, tools)
        if self.end is None:
            return text
        token = self._tokenizer.convert_ids_to_tokens(self.end)
        return text.removesuffix(self._closing.partition(token)[2]).rstrip("\n")

    def _rewritten_reply(
        self, before: Sequence[Message], own: Message, tools: Tools
    ) -> tuple[Tokens, str]:
        """The context or the header is written otherwise once the reply is there, so the two
        are compared only from the end of the last message on."""
        marked = [*before[:-1], _marked(before[-1])]
        texts = self.render(marked, tools, ask=True), self._up_to_end([*marked, own], tools)
        header, tail = self._tokenize([text.rpartition(_MARK)[2] for text in texts])
        return tail[common_length(header, tail) :], texts[1].rpartition(_MARK)[2]

    def _next_header(self, messages: Sequence[Message], tools: Tools, whole: str) -> Tokens:
        """A template without a closing mark, as GLM's, ends a turn by beginning the next."""
        if messages[-1]["role"] == "tool":
            marked = [*messages[:-1], _marked(messages[-1])]
            between = self.render(marked, tools).rpartition(_MARK)[0].rpartition(whole[-20:])[2]
            if first := [each for each in self._tokenize([between])[0] if each in self._added]:
                return (first[0],)
        return () if self.end is None else (self.end,)

    @cached_property
    def _closing(self) -> str:
        return self._after_mark([])

    def _after_mark(self, following: Sequence[Message]) -> str:
        text = self.render([_ASKED, {"role": "assistant", "content": _MARK}, *following])
        if _MARK not in text:
            raise _dropping("the assistant's text")
        return text.partition(_MARK)[2]

    @cached_property
    def _added(self) -> set[int]:
        added = self._tokenizer.added_tokens_decoder.items()
        return {number for number, token in added if token.content.strip()}


def _marked(message: Message, number: int | None = None) -> Message:
    return {**message, "content": _MARK if number is None else f"{_MARK}{number}Q"}


def _check_calls(message: Message, text: str) -> None:
    for call in message.get("tool_calls") or ():
        if (name := call.get("function", call).get("name", "")) not in text:
            raise _dropping(f'the call of the tool "{name}"')


def _closed_reasoning(message: Message) -> str:
    reasoning, has_end, _ = message["content"].partition(_END_THINK)
    reasoning = reasoning.replace(_THINK, "") if has_end else message.get("reasoning_content", "")
    return f"{reasoning.strip()}\n{_END_THINK}"


def _dropping(what: str) -> UserError:
    return UserError(f"the chat template would drop {what}. Remove that from the data, {_ANOTHER}.")


def _with_arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        text = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        calls.append({**call, "function": {**function, "arguments": text}})
    return {**message, "tool_calls": calls} if calls else message
