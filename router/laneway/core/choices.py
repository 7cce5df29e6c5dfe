"""Joins deltas: into whole choices for a caller that does not stream, or into one write."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from laneway.core.events import Delta, Finish, ToolCall
from laneway.core.extras import join_extras, join_fields

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def join_deltas(deltas: Sequence[Delta], index: int) -> Delta:
    """One delta that says the same as `deltas`, which are all for the choice `index`."""
    return Delta(
        "".join([delta.text for delta in deltas]),
        "".join([delta.reasoning for delta in deltas]),
        _join_tool_calls(piece for delta in deltas for piece in delta.tool_calls),
        [logprob for delta in deltas for logprob in delta.logprobs],
        index,
        join_extras(delta.extras for delta in deltas),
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
        replace(c, id=c.id or f"call_{os.urandom(12).hex()}", arguments=c.arguments or "{}")
        for c in calls
    ]


def last_deltas(finish: Finish) -> list[Delta]:
    """Returns the extras that came after each choice's last output, as deltas."""
    return [Delta(index=index, extras=each) for index, each in enumerate(finish.extras) if each]


def best_first(scores: Sequence[float], top_n: int | None) -> list[int]:
    """Returns the indexes of the `top_n` highest scores, or with none or 0, of them all."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


def text_or_refusal(delta: Delta) -> str:
    """Returns a delta's text, for a door that has no other place for a refusal."""
    refusal = delta.extras and delta.extras.message.get("refusal")
    return delta.text or (refusal if isinstance(refusal, str) else "")


def json_object(arguments: str) -> dict[str, Any] | None:
    """Decodes a call's arguments. None if they are not a JSON object."""
    try:
        return _decode_object(arguments)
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
            join_fields(piece.extras for piece in own if piece.extras) or None,
        )
        for index, own in sorted(by_index.items())
    ]
