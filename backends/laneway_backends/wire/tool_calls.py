"""Makes the pieces of streamed tool calls safe to join by index, whatever a server's habits."""

from dataclasses import dataclass

from laneway.adapter import BadReply, ToolCall
from laneway_backends.wire.chunks import Function, ToolCallPiece

MAX_CALLS = 1024


@dataclass
class _Call:
    their_index: int | None
    id: str = ""
    named: bool = False


class ToolCallNumbering:
    """Gives each tool call an index, and passes on its id and name only once.

    Some servers give no index, or 0 for every call, so a new id starts a new call. Some repeat
    the id and the name on every piece, which clients would join into nonsense.
    """

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def read(self, piece: ToolCallPiece) -> ToolCall:
        index = self._index_of(piece)
        call, function = self._calls[index], piece.function or Function()
        new_id = "" if call.id else piece.id or ""
        new_name = "" if call.named else function.name or ""
        call.id, call.named = call.id or new_id, call.named or bool(new_name)
        return ToolCall(index, new_id, new_name, function.arguments or "")

    def _index_of(self, piece: ToolCallPiece) -> int:
        for index in reversed(range(len(self._calls))):
            call = self._calls[index]
            same_id = not (piece.id and call.id) or piece.id == call.id
            if same_id and piece.index in (None, call.their_index):
                return index
        if len(self._calls) == MAX_CALLS:
            raise BadReply(f"it made over {MAX_CALLS:,} tool calls")
        self._calls.append(_Call(piece.index))
        return len(self._calls) - 1
