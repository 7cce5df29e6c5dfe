"""What the HTTP door needs of each API in order to answer, and the framing that they share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from laneway.core.choices import text_or_refusal, whole_tool_calls
from laneway.core.errors import GatewayError
from laneway.core.events import Delta, Finish, Reply, ToolCall

Json = dict[str, Any]

encode = msgspec.json.Encoder().encode
_LINE_SEPARATORS = [(c.encode(), b"\\u%04x" % ord(c)) for c in "\u0085\u2028\u2029"]


class WholeWriter(ABC):
    """Encodes the reply to one request."""

    @abstractmethod
    def whole(self, reply: Reply) -> bytes: ...


class Writer(WholeWriter):
    """One that can also encode it as server-sent events."""

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> bytes: ...

    @abstractmethod
    def text_event(self, text: str, is_reasoning: bool) -> bytes:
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
    """For an API whose output is a row of blocks: reasoning, text, and tool calls that come whole.

    One block at most is open. Its methods return the events that they cause.
    """

    def __init__(self) -> None:
        #: Whether the open block is reasoning. None while none is open.
        self._is_reasoning: bool | None = None

    def events(self, deltas: Sequence[Delta]) -> bytes:
        events = []
        for delta in deltas:
            if delta.reasoning:
                events.append(self.text_event(delta.reasoning, True))
            if text := text_or_refusal(delta):
                events.append(self.text_event(text, False))
            events += [self._close() + self._call_block(call) for call in delta.tool_calls]
        return b"".join(events)

    def moved(self) -> bytes:
        return self._close() if self._is_reasoning else b""

    def _open(self, is_reasoning: bool) -> bytes:
        closing, self._is_reasoning = self._close(), is_reasoning
        return closing + self._block_opened(is_reasoning)

    def _close(self) -> bytes:
        was_reasoning, self._is_reasoning = self._is_reasoning, None
        return b"" if was_reasoning is None else self._block_closed(was_reasoning)

    @abstractmethod
    def _block_opened(self, is_reasoning: bool) -> bytes: ...

    @abstractmethod
    def _block_closed(self, is_reasoning: bool) -> bytes: ...

    @abstractmethod
    def _call_block(self, call: ToolCall) -> bytes: ...


def only_choice(reply: Reply) -> Delta:
    """Returns the output of a reply that was not streamed, with its tool calls whole."""
    (choice,), (reason,) = reply.choices, reply.finish.reasons
    return Delta(text_or_refusal(choice), choice.reasoning, whole_tool_calls(choice, reason))


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), one_line({"type": name} | fields))


def one_line(value: object) -> bytes:
    """Encodes JSON without Unicode line separators, at which `str.splitlines` would break."""
    json = encode(value)
    if not json.isascii():
        for separator, escape in _LINE_SEPARATORS:
            json = json.replace(separator, escape)
    return json
