"""Joins deltas: into whole choices for a caller that does not stream, or into one write."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from laneway.core.events import Delta, ToolCall


def join_deltas(deltas: Sequence[Delta], index: int) -> Delta:
    """One delta that says the same as `deltas`, which are all for the choice `index`."""
    return Delta(
        "".join([delta.text for delta in deltas]),
        "".join([delta.reasoning for delta in deltas]),
        _join_tool_calls(piece for delta in deltas for piece in delta.tool_calls),
        [logprob for delta in deltas for logprob in delta.logprobs],
        index,
    )


def whole_choices(deltas: Sequence[Delta], choice_count: int) -> list[Delta]:
    by_index: list[list[Delta]] = [[] for _ in range(choice_count)]
    for delta in deltas:
        by_index[delta.index].append(delta)
    return [join_deltas(own, index) for index, own in enumerate(by_index)]


def whole_tool_calls(choice: Delta, finish_reason: str) -> list[ToolCall]:
    """Returns a choice's calls, each with an id and arguments, less one that a limit cut short."""
    calls = list(choice.tool_calls)
    if calls and finish_reason == "length" and json_object(calls[-1].arguments) is None:
        calls.pop()
    return [
        ToolCall(c.index, c.id or f"call_{os.urandom(12).hex()}", c.name, c.arguments or "{}")
        for c in calls
    ]


def json_object(arguments: str) -> dict[str, Any] | None:
    """Decodes a call's arguments. None if they are not a JSON object."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


def _join_tool_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(
            index,
            next((piece.id for piece in own if piece.id), ""),
            next((piece.name for piece in own if piece.name), ""),
            "".join(piece.arguments for piece in own),
        )
        for index, own in sorted(by_index.items())
    ]
