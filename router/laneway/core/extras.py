"""The fields of a reply that Laneway does not know, and how their streamed pieces are joined."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

Fields = dict[str, Any]

# Strings under names with these endings come in pieces. Others are repeated on each piece.
_TEXTS = (
    *("text", "content", "refusal", "transcript", "data", "input", "arguments", "summary"),
    *("thinking", "reasoning", "signature"),
)


class Extras(Struct, gc=False):
    """The fields of a backend's reply that Laneway does not know, grouped by where they were found.

    The groups follow the shape of an OpenAI reply. No field has an empty or null value.
    """

    reply: Fields = {}
    choice: Fields = {}
    #: Of a message, or in a stream, of a delta.
    message: Fields = {}
    usage: Fields = {}
    #: The backend's name for reasoning, if that is not `reasoning`.
    reasoning_key: str = ""


def join_extras(pieces: Iterable[Extras | None]) -> Extras | None:
    if len(given := [each for each in pieces if each]) < 2:
        return given[0] if given else None
    return Extras(
        {name: value for each in given for name, value in each.reply.items()},
        join_fields([each.choice for each in given], joins_text=False),
        join_fields([each.message for each in given]),
        {name: value for each in given for name, value in each.usage.items()},
        max(each.reasoning_key for each in given),
    )


def join_fields(pieces: Iterable[Fields], joins_text: bool = True) -> Fields:
    """Joins lists end to end, and objects field by field. Of any other values the last stands."""
    by_name: dict[str, list[Any]] = {}
    for piece in pieces:
        for name, value in piece.items():
            if value is not None:
                by_name.setdefault(name, []).append(value)
    return {name: _join(name, values, joins_text) for name, values in by_name.items()}


def _join(name: str, values: list[Any], joins_text: bool) -> Any:
    last = values[-1]
    if len(values) == 1 or any(type(value) is not type(last) for value in values):
        return last
    if isinstance(last, list):
        return [item for value in values for item in value]
    if isinstance(last, dict):
        return join_fields(values, joins_text)
    is_text = joins_text and isinstance(last, str) and name.endswith(_TEXTS)
    return "".join(values) if is_text else last
