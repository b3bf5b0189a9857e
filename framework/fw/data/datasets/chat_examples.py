"""From conversations to examples, in which the assistant's turns are scored."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal

import attrs

from fw.base.text_files import log
from fw.config import UserError
from fw.core import Example, TextProtocol
from fw.core.text.chat_template import Tools, Turn
from fw.core.text.format import chat_template
from fw.data.readers.conversations import Conversation, Message

Score = Literal["all", "last", "none"]

_NOTICES = {
    "unanswered": "end in messages that no scored turn follows, and those are not read",
    "too long": "were left out, since none of their turns fits within max_length",
    "rewritten": "have a reply of which the chat template leaves a part out, such as its reasoning",
}


def scored_turns(conversation: Conversation, score: Score) -> list[int]:
    """By their place among the messages."""
    own = [n for n, each in enumerate(conversation.messages) if each["role"] == "assistant"]
    scored = [number for number in own if conversation.messages[number].get("weight", 1)]
    if not scored and score != "none":
        raise UserError(
            f"{conversation.origin} has no assistant turn{' of weight 1' if own else ''} to learn "
            "from. Add one or remove the row. For prompts alone, give score: 'none'."
        )
    scored = scored if score == "all" else scored[-1:]
    for number in scored if score != "none" else ():
        reply = conversation.messages[number]
        if not (reply["content"].strip() or reply.get("tool_calls")):
            raise UserError(
                f"{conversation.origin} has an empty reply, which would teach the model to say "
                "nothing. Fill it in, remove the row, or give that message weight: 0."
            )
    return scored


def ended_turn(text: TextProtocol, messages: Sequence[Message], number: int, tools: Tools) -> Turn:
    """If the template ends a turn in plain text, end-of-text follows, so that the model stops."""
    template = chat_template(text)
    turn = template.turn(messages, number, tools)
    if template.end is None and turn.reply[-1:] != (text.end,):
        return turn._replace(reply=(*turn.reply, text.end))
    return turn


def without_last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def without_oldest_exchange(messages: Sequence[Message]) -> list[Message] | None:
    """A system prompt stays. None if there is only one exchange."""
    asked = [number for number, each in enumerate(messages) if each["role"] == "user"]
    return [*messages[: asked[0]], *messages[asked[1] :]] if asked[1:] else None


class ChatEncoder:
    def __init__(self, text: TextProtocol, score: Score, max_length: int | None) -> None:
        self.text, self.score, self.limit = text, score, text.limit(max_length)
        self._may_leave_out = max_length is not None
        self._counts, self._firsts = Counter[str](), dict[str, str]()

    def __call__(self, conversations: Iterable[Conversation]) -> Iterator[Example]:
        total = 0
        for conversation in conversations:
            total += 1
            try:
                examples = self._examples(conversation)
            except UserError as error:
                raise UserError(f"{conversation.origin}: {error.message}") from error
            own = {"origin": conversation.origin, "domain": conversation.domain}
            extra = self._answered_messages(conversation) | (conversation.extra or {})
            yield from (attrs.evolve(e, extra=extra, **own) for e in examples)  # type: ignore[arg-type]
        for kind, count in self._counts.items():
            log.warning(
                f"%d of %d conversations {_NOTICES[kind]}. The first is %s.",
                count,
                total,
                self._firsts[kind],
            )

    def _answered_messages(self, conversation: Conversation) -> dict[str, Any]:
        """For a reward: what the one reply answers, before any template."""
        messages, numbers = conversation.messages, scored_turns(conversation, self.score)
        if self.score == "none":
            return {"prompt_messages": list(without_last_reply(messages))}
        return {"prompt_messages": messages[: numbers[0]]} if self.score == "last" else {}

    def _examples(self, conversation: Conversation) -> list[Example]:
        messages, numbers = conversation.messages, scored_turns(conversation, self.score)
        if self.score == "none":
            # A reply that is empty keeps an example in the form that prompts alone have.
            messages = [*without_last_reply(messages), {"role": "assistant", "content": ""}]
            numbers = [len(messages) - 1]
        elif numbers[-1] < len(messages) - 1:
            self._note("unanswered", conversation)
        turns = {number: self._turn(messages, number, conversation) for number in numbers}
        kept = {number: turn for number, turn in turns.items() if self._fits(turn)}
        longest = max(map(_length, turns.values()))
        if not kept:
            messages, kept = self._shortened(messages, numbers, conversation)
        cut = 0 if kept == turns else longest - max(map(_length, kept.values()), default=0)
        if not kept and not self._may_leave_out:  # it has to be counted with those that are cut
            prompt, reply, _ = turns[numbers[0]]
            return [self.text.fit(Example(prompt, reply), self.limit)]
        if not kept:
            self._note("too long", conversation)
        if any(turn.loses_text for turn in kept.values()):
            self._note("rewritten", conversation)
        examples, replies = [], iter(kept)
        for example in self._joined(list(kept.values())):
            own = list(islice(replies, 1 + len(example.between)))
            source = {"messages": list(messages), "tools": conversation.tools, "replies": own}
            examples.append(attrs.evolve(example, conversation=source))
        return [*examples[:-1], *(attrs.evolve(each, cut=cut) for each in examples[-1:])]

    def _turn(self, messages: Sequence[Message], number: int, conversation: Conversation) -> Turn:
        if self.score != "none":
            return ended_turn(self.text, messages, number, conversation.tools)
        prompt = chat_template(self.text).prompt(messages[:number], conversation.tools)
        return Turn(prompt, (self.text.end,), False)

    def _shortened(
        self, messages: list[Message], numbers: Sequence[int], conversation: Conversation
    ) -> tuple[list[Message], dict[int, Turn]]:
        """The first of those turns that can be made to fit, after as many exchanges as do."""
        for number in numbers:
            own = messages[: number + 1]
            while shorter := without_oldest_exchange(own):
                own = shorter
                if self._fits(turn := self._turn(own, len(own) - 1, conversation)):
                    return own, {len(own) - 1: turn}
        return messages, {}

    def _fits(self, turn: Turn) -> bool:
        length = _length(turn) if self.text.joined else max(len(turn.prompt), len(turn.reply))
        return not self.limit or length <= self.limit

    def _joined(self, turns: Sequence[Turn]) -> list[Example]:
        """A turn goes on the sequence before it, unless the template has rewritten that."""
        examples: list[Example] = []
        for prompt, reply, _ in turns:
            if examples and self.text.joined and prompt[: len(last := examples[-1])] == last.tokens:
                between = (*last.between, (len(last.target), prompt[len(last) :]))
                examples[-1] = attrs.evolve(last, target=last.target + reply, between=between)
            else:
                said = reply[:-1] if reply[-1] in self.text.end_tokens else reply
                examples.append(
                    Example(prompt, reply, self.text.decode(prompt), self.text.decode(said))
                )
        return examples

    def _note(self, kind: str, conversation: Conversation) -> None:
        self._counts[kind] += 1
        self._firsts.setdefault(kind, conversation.origin)


def _length(turn: Turn) -> int:
    return len(turn.prompt) + len(turn.reply)
