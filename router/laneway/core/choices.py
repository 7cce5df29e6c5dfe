"""Joins deltas: into whole choices for a caller that does not stream, or into one write."""

import os
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import msgspec
from msgspec.structs import replace

from laneway.core.events import Delta, Finish, ToolCall
from laneway.core.extras import join_extras, join_fields

# The finish reasons of a reply that the model did not end itself.
_CUT_SHORT = frozenset({"length", "content_filter", "abort"})
# How the markup begins that models write at the end of a tool call.
_CLOSING_MARKUP = ("</", "<|")

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


def join_deltas(deltas: Sequence[Delta], index: int) -> Delta:
    """Merges deltas that all belong to the choice `index` into one delta."""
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


def cut_choices(finish: Finish, stops: Sequence[str] = ()) -> list[bool]:
    """Returns for each choice whether it may have ended in the middle of a tool call."""
    inner_stops = [stop for stop in stops if not stop.startswith(_CLOSING_MARKUP)]
    return [
        reason in _CUT_SHORT or matched_stop(finish, index) in inner_stops
        for index, reason in enumerate(finish.reasons)
    ]


def matched_stop(finish: Finish, index: int) -> object:
    """Returns the stop sequence or token that ended a choice, which vLLM and SGLang tell."""
    told = extras.choice if finish.extras and (extras := finish.extras[index]) else {}
    return told.get("stop_reason") or told.get("matched_stop")


def finished_choices(deltas: Sequence[Delta], cut: Sequence[bool]) -> list[Delta]:
    """Returns a reply's whole choices, without the last tool call of any choice that was `cut`.

    Engines close the JSON of a truncated call, so an incomplete call can look complete.
    """
    choices = whole_choices(deltas, len(cut))
    for choice in compress(choices, cut):
        earlier = choice.tool_calls[:-1]
        choice.tool_calls = [c for c in earlier if json_object(c.arguments or "{}") is not None]
    return choices


def with_true_reasons(finish: Finish, max_tokens: int | None, context_tokens: int | None) -> Finish:
    """Corrects `tool_calls` to `length` if the reply ended exactly at a limit.

    Some engines report `tool_calls` for any reply in which their parser found a call.
    """
    if not (usage := finish.usage):
        return finish
    tokens = usage.completion_tokens / len(finish.reasons)
    if tokens == max_tokens or usage.prompt_tokens + tokens == context_tokens:
        reasons = ["length" if each == "tool_calls" else each for each in finish.reasons]
        return replace(finish, reasons=reasons)
    return finish


def filled_tool_calls(choice: Delta) -> list[ToolCall]:
    """Returns a choice's calls, each with an id and arguments."""
    return [
        replace(c, id=c.id or f"call_{os.urandom(12).hex()}", arguments=c.arguments or "{}")
        for c in choice.tool_calls
    ]


def last_deltas(finish: Finish) -> list[Delta]:
    """Returns the extras that came after each choice's last output, as deltas."""
    return [Delta(index=index, extras=each) for index, each in enumerate(finish.extras) if each]


def best_first(scores: Sequence[float], top_n: int | None) -> list[int]:
    """Returns the indexes of the `top_n` highest scores, or with none or 0, of them all."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


def refusal_in(delta: Delta) -> str:
    refusal = delta.extras and delta.extras.message.get("refusal")
    return refusal if isinstance(refusal, str) else ""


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
