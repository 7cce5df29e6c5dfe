"""What the HTTP server needs of each API in order to answer, and the framing that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from laneway.core.choices import filled_tool_calls, refusal_in
from laneway.core.errors import GatewayError
from laneway.core.events import Delta, Finish, Reply, Route, ToolCall
from laneway.protocols.thinking import Signed, signed_in

Json = dict[str, Any]

#: The kinds of block that hold text. The first two are also the values of `is_reasoning`.
TEXT, REASONING, REFUSAL = 0, 1, 2

encode = msgspec.json.Encoder().encode
_LINE_SEPARATORS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\u0085\u2028\u2029"]


class WholeWriter(ABC):
    """Encodes the reply to one request."""

    media_type = "application/json"

    @abstractmethod
    def whole(self, reply: Reply) -> bytes: ...


class Writer(WholeWriter):
    """A `WholeWriter` that can also encode a reply as server-sent events."""

    def routed(self, route: Route) -> None:
        """Notes where the request has been sent."""
        return

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> bytes: ...

    @abstractmethod
    def text_event(self, text: str, is_reasoning: bool, /) -> bytes:
        """Encodes plain text of the first choice as `events` would, but faster."""

    def moved(self) -> bytes:
        """Notes that what follows comes from another attempt."""
        return b""

    def ping(self) -> bytes:
        return b": ping\n\n"

    @abstractmethod
    def last_events(self, finish: Finish) -> bytes: ...

    @abstractmethod
    def error_events(self, error: GatewayError) -> bytes:
        """Ends a stream that has failed."""


class BlockWriter(Writer):
    """A writer for APIs whose output is a sequence of blocks: text, reasoning, refusals and tool
    calls.

    At most one block is open at a time. Each method returns the events that it causes.
    """

    def __init__(self) -> None:
        #: The kind of the open block. None while none is open.
        self._kind: int | None = None

    def events(self, deltas: Sequence[Delta]) -> bytes:
        events = []
        for delta in deltas:
            if delta.reasoning:
                events.append(self.text_event(delta.reasoning, REASONING))
            if delta.extras:
                events += map(self._signed_block, signed_in(delta))
            if delta.text:
                events.append(self.text_event(delta.text, TEXT))
            if refusal := refusal_in(delta):
                events.append(self.text_event(refusal, REFUSAL))
            events += [self._close() + self._call_block(call) for call in delta.tool_calls]
        return b"".join(events)

    @abstractmethod
    def text_event(self, text: str, kind: int) -> bytes: ...

    def moved(self) -> bytes:
        return self._close() if self._kind == REASONING else b""

    def _open(self, kind: int) -> bytes:
        closing, self._kind = self._close(), kind
        return closing + self._block_opened(kind)

    def _close(self) -> bytes:
        kind, self._kind = self._kind, None
        return b"" if kind is None else self._block_closed(kind)

    @abstractmethod
    def _block_opened(self, kind: int) -> bytes: ...

    @abstractmethod
    def _block_closed(self, kind: int) -> bytes: ...

    @abstractmethod
    def _signed_block(self, block: Signed) -> bytes:
        """Ends the open block of reasoning with its signature, or writes one that has no text."""

    @abstractmethod
    def _call_block(self, call: ToolCall) -> bytes: ...


def only_choice(reply: Reply) -> Delta:
    """Returns the output of a reply that was not streamed, with its tool calls whole."""
    (choice,) = reply.choices
    return replace(choice, tool_calls=filled_tool_calls(choice))


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), one_line({"type": name} | fields))


def one_line(value: object) -> bytes:
    """Encodes JSON without Unicode line separators, at which `str.splitlines` would break."""
    json = encode(value)
    if not json.isascii():
        for separator, escape in _LINE_SEPARATORS:
            json = json.replace(separator, escape)
    return json
