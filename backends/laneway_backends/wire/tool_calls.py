"""Makes the pieces of streamed tool calls safe to join by index, whatever a server's habits."""

import os
from dataclasses import dataclass, field
from typing import Any

import msgspec

from laneway.adapter import BadReply, ToolCall
from laneway_backends.wire.chunks import Function, ToolCallPiece, unknown_fields

MAX_CALLS = 1024

_KNOWN = frozenset(ToolCallPiece.__struct_encode_fields__)


@dataclass
class _Call:
    their_index: int | None
    their_id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    is_function: bool = True
    #: Its place among those passed on. None while it may be only a repeat of `like`.
    index: int | None = None
    like: "_Call | None" = None
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def has_ended(self) -> bool:
        try:
            msgspec.json.decode("".join(self.arguments), type=msgspec.Raw)
        except (ValueError, RecursionError):
            return False
        return True


class ToolCallNumbering:
    """Gives each tool call an index and an id, and passes on its id and name only once.

    Some servers give no index, or 0 for every call, or no id. Some repeat the id and the name on
    every piece, which clients would join into nonsense, and some repeat a whole call.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._passed = 0

    def read(self, piece: ToolCallPiece, raw: dict[str, Any]) -> ToolCall | None:
        function, extras = piece.function or Function(), unknown_fields(raw, _KNOWN)
        name, arguments = function.name or "", function.arguments_text()
        if extras.get("type") == "function":
            del extras["type"]
        if is_new := not (call := self._find(piece, name, arguments)):
            call = self._add(piece, name)
        assert call
        new_name = "" if call.name else name
        call.name, call.is_function = call.name or name, call.is_function and "type" not in extras
        call.arguments.append(arguments)
        if call.index is None:
            call.extras |= extras
            return None
        call_id = (piece.id or _new_id()) if is_new else ""
        return ToolCall(call.index, call_id, new_name, arguments, extras or None)

    def last_pieces(self) -> list[ToolCall]:
        """Returns the calls that were no repeats after all, and `{}` for any with no arguments."""
        pieces = []
        for call in self._calls:
            arguments = "".join(call.arguments)
            if call.index is None:
                if call.like and arguments != "".join(call.like.arguments):
                    whole = _new_id(), call.name, arguments or "{}", call.extras or None
                    pieces.append(ToolCall(self._next_index(), *whole))
            elif call.is_function and not arguments.strip():
                pieces.append(ToolCall(call.index, arguments="{}"))
        return pieces

    def _find(self, piece: ToolCallPiece, name: str, arguments: str) -> _Call | None:
        for call in reversed(self._calls):
            if piece.index not in (None, call.their_index):
                continue
            if piece.id and call.their_id and piece.id != call.their_id:
                continue
            if name and call.name:
                begins_again = arguments.lstrip().startswith("{") and call.has_ended
                if name != call.name or begins_again:
                    return None
            call.their_id = call.their_id or piece.id
            return call
        return None

    def _add(self, piece: ToolCallPiece, name: str) -> _Call:
        if len(self._calls) == MAX_CALLS:
            raise BadReply(f"it made over {MAX_CALLS:,} tool calls")
        namesakes = [each for each in self._calls if piece.id and each.their_id == piece.id]
        call = _Call(piece.index, piece.id)
        call.like = next((each for each in namesakes if each.name == name), None)
        if not call.like:
            call.index = self._next_index()
            piece.given_id = None if namesakes else piece.given_id
        self._calls.append(call)
        return call

    def _next_index(self) -> int:
        self._passed += 1
        return self._passed - 1


def _new_id() -> str:
    return f"call_{os.urandom(12).hex()}"
