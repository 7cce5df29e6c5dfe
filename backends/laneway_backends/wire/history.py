"""Rewrites a conversation for what a server's chat template reads."""

from collections.abc import Sequence, Set
from itertools import takewhile
from typing import Any

from laneway.adapter import Message, message_text

# These mark where a provider should cache a prompt, and change no answer.
_CACHE_MARKS = frozenset({"cache_control", "prompt_cache_breakpoint"})
# Gemini 3 refuses a call with no signature. This is Google's word for one that another model made.
_UNSIGNED_CALL = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}


def is_plain_text(messages: Sequence[Message]) -> bool:
    """Whether each message is only a usual role and a string, so that none needs rewriting."""
    for message in messages:
        if (
            len(message) > 2
            or type(message.get("content")) is not str
            or message["role"] == "developer"
        ):
            return False
    return True


def with_reasoning_content(messages: Sequence[Message]) -> list[Message]:
    """Renames earlier reasoning, for a server that reads it only as `reasoning_content`."""
    return [
        _without(m, {"reasoning"})
        | ({"reasoning_content": m["reasoning"]} if m.get("reasoning") else {})
        for m in messages
    ]


def with_empty_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Supplies `reasoning_content` to each assistant message since the user last spoke."""
    turn = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=0)
    renamed = with_reasoning_content(messages)
    return renamed[:turn] + _with_reasoning(renamed[turn:], "")


def with_blank_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Supplies it to every assistant message, as a space, since Kimi takes empty for missing."""
    return _with_reasoning(with_reasoning_content(messages), " ")


def _with_reasoning(messages: Sequence[Message], text: str) -> list[Message]:
    return [
        m | {"reasoning_content": m.get("reasoning_content") or text}
        if m["role"] == "assistant"
        else m
        for m in messages
    ]


def without_keys(objects: Sequence[dict[str, Any]], keys: Set[str]) -> list[dict[str, Any]]:
    return [_without(each, keys) for each in objects]


def without_signatures(
    messages: Sequence[Message], keeps_claudes: bool, keeps_geminis: bool
) -> list[Message]:
    """Leaves out the signed thinking of models other than the one that is to read the messages."""
    keys = set() if keeps_claudes else {"thinking_blocks"}
    keys |= {"thinking_before"} if keeps_geminis else {"thinking_before", "extra_content"}
    return [
        _without(m | {"tool_calls": without_keys(calls, keys)}, keys)
        if (calls := m.get("tool_calls"))
        else _without(m, keys)
        for m in messages
    ]


def with_thought_signatures(messages: Sequence[Message], are_trusted: bool = True) -> list[Message]:
    """Gives a stand-in for a signature to the first call of each message that has none."""
    signed = list(messages if are_trusted else without_signatures(messages, False, False))
    for number, message in enumerate(signed):
        if (calls := message.get("tool_calls")) and not calls[0].get("extra_content"):
            signed[number] = message | {"tool_calls": [calls[0] | _UNSIGNED_CALL, *calls[1:]]}
    return signed


def without_cache_marks(body: dict[str, Any]) -> dict[str, Any]:
    """Leaves the marks out of a request, its messages, their parts and calls, and its tools."""
    body = _unmarked(body, ())
    if "messages" in body:
        messages = [_unmarked(each, ("content", "tool_calls")) for each in body["messages"]]
        body = body | {"messages": messages}
    if "tools" in body:
        body = body | {"tools": [_unmarked(tool, ("function",)) for tool in body["tools"]]}
    return body


def _unmarked(fields: dict[str, Any], inner: tuple[str, ...]) -> dict[str, Any]:
    for name in inner:
        if isinstance(value := fields.get(name), list):
            fields = fields | {name: without_keys(value, _CACHE_MARKS)}
        elif isinstance(value, dict):
            fields = fields | {name: _without(value, _CACHE_MARKS)}
    return _without(fields, _CACHE_MARKS)


def _without(fields: dict[str, Any], keys: Set[str]) -> dict[str, Any]:
    return fields if keys.isdisjoint(fields) else {k: v for k, v in fields.items() if k not in keys}


def without_developer(messages: Sequence[Message], only_first: bool) -> Sequence[Message]:
    """Makes a developer's messages the system's, since most templates skip a role that they lack.

    Those at the start become one, as some templates allow only one.
    """
    if not any(m["role"] == "developer" for m in messages):
        return messages
    first = list(takewhile(lambda m: m["role"] in ("system", "developer"), messages))
    rest = messages[len(first) :]
    if len(first) > 1 and any(m["role"] == "developer" for m in first):
        first = [{"role": "system", "content": "\n\n".join(map(message_text, first))}]
    return [*map(_as_system, first), *(rest if only_first else map(_as_system, rest))]


def _as_system(message: Message) -> Message:
    return message | {"role": "system"} if message["role"] == "developer" else message
