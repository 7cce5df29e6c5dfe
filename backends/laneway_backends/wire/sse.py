"""A parser for server-sent events, after the WHATWG standard. It does no I/O."""

from itertools import repeat

from laneway.adapter import BackendError

MAX_EVENT_BYTES = 8 << 20

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class EventParser:
    """Parses bytes into events, so a cut inside a character is harmless and U+2028 ends no line."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False
        self._first_line = True
        self._name = b""
        self._data: list[bytes] = []
        self._event_bytes = 0

    @property
    def is_between_events(self) -> bool:
        """Whether no event is half read, so that whole ones ending in LF may bypass the parser."""
        return not (self._partial or self._data or self._name or self._after_cr)

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """Returns the name and the data of each event that `chunk` completes."""
        if self.is_between_events and (plain := _plain_events(chunk)):
            self._first_line = False
            return plain
        events = []
        for line in self._lines(chunk):
            if not line:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                    self._data.clear()
                self._name, self._event_bytes = b"", 0
                continue
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
                self._event_bytes += len(line)
            elif field == b"event":
                self._name = value.removeprefix(b" ")
        if self._event_bytes + len(self._partial) > MAX_EVENT_BYTES:
            raise BackendError(f"it sent an event of over {MAX_EVENT_BYTES >> 20} MiB")
        return events

    def _lines(self, chunk: bytes) -> list[bytes]:
        if self._after_cr and chunk:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        if not chunk:
            return []
        lines, last = chunk.splitlines(), chunk[-1]
        self._after_cr = last == 13
        rest = b"" if last in (10, 13) else lines.pop()
        if lines:
            if self._partial:
                lines[0] = bytes(self._partial) + lines[0]
                self._partial.clear()
            if self._first_line:
                self._first_line = False
                lines[0] = lines[0].removeprefix(_BYTE_ORDER_MARK)
        if rest:
            self._partial += rest
        return lines


def _plain_events(chunk: bytes) -> list[tuple[bytes, bytes]]:
    """Returns the events of a chunk that is only whole, unnamed events of one line, as most are."""
    if chunk.startswith(b"data: ") and chunk.endswith(b"\n\n") and b"\r" not in chunk:
        payloads = chunk[len(b"data: ") : -2].split(b"\n\ndata: ")
        if chunk.count(b"\n") == 2 * len(payloads) and len(chunk) <= MAX_EVENT_BYTES:
            return list(zip(repeat(b""), payloads))
    return []
