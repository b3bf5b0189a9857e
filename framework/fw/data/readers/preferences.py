"""A row as a prompt with a chosen and a rejected answer: as texts, or as conversations."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fw.config import UserError
from fw.data.readers.conversations import (
    Conversation,
    Message,
    has_conversation,
    is_message_list,
    read_preference,
)
from fw.data.readers.rows import Row

SIDES = ("chosen", "rejected")


class Preference(NamedTuple):
    """All of it is JSON, so that it can be shuffled on disk."""

    prompt: str | list[Message]
    answers: Sequence[Any]
    """The chosen and the rejected one: texts after a text, and messages after messages."""
    origin: str
    tools: list[dict[str, Any]] | None = None
    weight: float = 1.0
    extra: dict[str, Any] | None = None


def has_messages(row: Row, cells: Sequence[Any]) -> bool:
    """`cells` are those of its two answers."""
    are_messages = (is_message_list(cell) or is_message_list([cell]) for cell in cells)
    return has_conversation(row) or any(are_messages)


def read_conversations(row: Row, cells: Sequence[Any]) -> Preference:
    chosen, rejected = (read_preference(row, cell) for cell in cells)
    for side, conversation in zip(SIDES, (chosen, rejected), strict=True):
        if conversation.messages[-1]["role"] != "assistant" or len(conversation.messages) < 2:
            raise UserError(
                f"{row.origin}: its {side} conversation must end in the assistant's reply to a "
                "message. Correct or remove the row."
            )
    if _asked(chosen) != _asked(rejected):
        raise UserError(
            f"{row.origin}: its two conversations differ before their last replies, and only "
            "those are compared. End both at the first reply that differs."
        )
    replies = [each.messages[-1] for each in (chosen, rejected)]
    return Preference(_asked(chosen), replies, row.origin, chosen.tools)


def _asked(conversation: Conversation) -> list[Message]:
    return [_without_weight(message) for message in conversation.messages[:-1]]


def _without_weight(message: Mapping[str, Any]) -> Message:
    return {key: value for key, value in message.items() if key != "weight"}
