"""A row as a conversation: from messages, or from the layouts of ShareGPT and Alpaca."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from fw.config import UserError, suggest
from fw.data.readers.rows import Row
from fw.data.readers.values import as_json

Message = dict[str, Any]

_LISTS = ("messages", "conversations", "conversation")
_ASKING = ("instruction", "input", "context")
_REPLIES = ("output", "completion", "response", "target")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
COLUMNS = (*_LISTS, *_ASKING, "prompt", *_REPLIES)
FURTHER_COLUMNS = ("system", "system_prompt", "tools", "functions", "history", *_MEDIA)
"""Those that are read if a row has them."""

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
}


class Conversation(NamedTuple):
    """All of it is JSON, so that it can be shuffled on disk."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    origin: str
    domain: str | None = None
    extra: dict[str, Any] | None = None


def has_conversation(row: Row) -> bool:
    listed = isinstance(row.cells.get("prompt"), list)
    return listed or any(row.cells.get(key) is not None for key in (*_LISTS, "instruction"))


def is_message_list(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and (
        {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    )


def without_nulls(value: Any) -> Any:
    """In an Arrow table, each object has all the keys that any row's has."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_conversation(row: Row) -> Conversation:
    try:
        if column := next(filter(row.cells.get, _MEDIA), None):
            raise UserError(f'it has "{column}", and fw trains on text alone. Remove the row.')
        given = _given_messages(row)
        messages = [_message(each, number) for number, each in enumerate(given, 1)]
        system = row.cells.get("system") or row.cells.get("system_prompt")
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": _text(system, "its system prompt")})
        tools = _tools(row.cells.get("tools") or row.cells.get("functions"))
        if (
            any("from" in each or "function_call" in each for each in given)
            or "functions" in row.cells
        ):
            _number_calls(messages)
            # ShareGPT and OpenAI's older format list bare functions.
            tools = tools and [
                t if "function" in t else {"type": "function", "function": t} for t in tools
            ]
    except UserError as error:
        raise UserError(f"{row.origin}: {error.message}") from None
    return Conversation(messages, tools, row.origin)


def read_preference(row: Row, reply: Any) -> Conversation:
    """The row's conversation with one of its replies, which may also repeat what it answers."""
    if isinstance(reply, dict):
        reply = [reply]
    replies = _as_list(reply, "assistant")
    cells = {name: cell for name, cell in row.cells.items() if name not in _REPLIES}
    is_whole = (
        _ROLES.get(str(replies[0].get("from", replies[0].get("role"))).lower()) != "assistant"
    )
    try:
        asked = [] if is_whole else _given_messages(Row(cells, row.origin))
    except UserError as error:
        raise UserError(f"{row.origin}: {error.message}") from None
    return read_conversation(Row(cells | {_LISTS[0]: [*asked, *replies]}, row.origin))


def _given_messages(row: Row) -> list[Any]:
    cells = row.cells
    if key := next((key for key in _LISTS if cells.get(key) is not None), None):
        messages = _json(cells[key], f'its "{key}"')
        if not (isinstance(messages, list) and messages):
            raise UserError(f'its "{key}" is no list of messages. Fill it in, or remove the row.')
        return messages
    reply = next((cells[key] for key in _REPLIES if cells.get(key) is not None), None)
    if cells.get("instruction") is not None:
        parts = (_text(cells.get(key), f'its "{key}"') for key in _ASKING)
        pairs = [
            *_json(cells.get("history") or [], "its history"),
            ["\n\n".join(filter(str.strip, parts)), reply],
        ]
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise UserError("its history must be a list of [instruction, output] pairs.")
        return [
            m
            for asked, said in pairs
            for m in (*_as_list(asked, "user"), *_as_list(said, "assistant"))
        ]
    if cells.get("prompt") is not None:
        asked = _as_list(cells["prompt"], "user")
        return [
            *({**each, "weight": 0} if reply else each for each in asked),
            *_as_list(reply, "assistant"),
        ]
    raise UserError(
        f"it has the columns {', '.join(cells)}. A conversation needs messages, conversations, "
        "instruction and output, or prompt and completion."
    )


def _as_list(cell: Any, role: str) -> list[Any]:
    if cell is None:
        return []
    return _json(cell, "") if is_message_list(cell) else [{"role": role, "content": cell}]


def _message(given: Any, number: int) -> Message:
    where = f"message {number}"
    if not isinstance(given, dict):
        raise UserError(f'{where} is no object such as {{"role": "user", "content": "Hi"}}.')
    # A table of messages has null for each key that only some of them have.
    message = {key: value for key, value in given.items() if value is not None}
    name = str(message.pop("from", message.get("role")))
    if name.lower() not in _ROLES:
        raise UserError(
            f'{where} has the unknown role "{name}". Rename it. '
            f"{suggest(name, ['system', 'user', 'assistant', 'tool'])}"
        )
    if not {"content", "value", "tool_calls", "function_call"} & message.keys():
        raise UserError(f'{where} has no "content". Fill it in, or remove it.')
    content = message.pop("value", message.get("content"))
    if name == "function_call":
        calls, content = _json(content, where), ""
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if call := message.pop("function_call", None):
        message["tool_calls"] = [call]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(each, where) for each in _json(calls, where)]
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"{where} has the weight {message['weight']}. Make it 0 or 1.")
    role = _ROLES[name.lower()]
    is_json = role == "tool" and not isinstance(content, str) and not _is_parts(content)
    return message | {
        "role": role,
        "content": as_json(content) if is_json else _text(content, where),
    }


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def _text(content: Any, where: str) -> str:
    if not isinstance(content, list | dict):
        return "" if content is None else str(content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text"):
            raise UserError(
                f'{where} has a part of the type "{kind}", and fw trains on text alone. Remove '
                "that part, or the row."
            )
        texts.append(str(part.get("text") or "") if isinstance(part, dict) else str(part))
    return "".join(texts)


def _call(call: Any, where: str) -> dict[str, Any]:
    """With its arguments as an object, which is how templates take them."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, Mapping) and function.get("name")):
        raise UserError(f'{where} has a tool call without a "name". Give it one.')
    arguments = _json(function.get("arguments") or {}, f"the arguments in {where}")
    own = {"id": call["id"]} if call.get("id") else {}
    return own | {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def _number_calls(messages: list[Message]) -> None:
    """ShareGPT has no ids, and Mistral's template demands some of nine characters."""
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        for place, call in enumerate(message.get("tool_calls", ())):
            call.setdefault("id", f"call{number:03d}{place:02d}")
            waiting.append(call)
        if message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _tools(cell: Any) -> list[dict[str, Any]] | None:
    tools = _json(cell or [], "its tools")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UserError("its tools must be a list of JSON schemas.")
    return tools or None


def _json(cell: Any, where: str) -> Any:
    """Plain JSON values, from a cell that holds them or holds their text."""
    try:
        return json.loads(cell if isinstance(cell, str) else as_json(cell))
    except ValueError as error:
        raise UserError(f"{where} is not valid JSON ({error}). Correct it.") from error
