"""Reads a multipart form that has one file, as it arrives."""

from collections.abc import AsyncGenerator

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from laneway.core.errors import InvalidRequest
from laneway.servers.http.exchange import Exchange

MAX_OTHER_BYTES = 64 << 10
READ_BYTES = 128 << 10

_USAGE = "send multipart/form-data with the fields `file` and `purpose`"


class Form:
    """`fields` and `file_name` are whole once `file` has ended."""

    def __init__(self, exchange: Exchange) -> None:
        kind, options = parse_options_header(exchange.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise InvalidRequest(_USAGE)
        self.fields: dict[str, bytearray] = {}
        self.file_name = ""
        self._body = exchange.upload
        self._boundary = options[b"boundary"]
        self._header, self._file, self._part = bytearray(), bytearray(), bytearray()
        self._ended = False

    async def file(self) -> AsyncGenerator[bytes, None]:
        other_bytes = 0
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_part_begin": self._begin_part,
                    "on_header_field": self._add_to_header,
                    "on_header_value": self._add_to_header,
                    "on_header_end": self._end_header,
                    "on_part_data": lambda data, start, end: self._part.extend(data[start:end]),
                    "on_end": lambda: setattr(self, "_ended", True),
                },
            )
            while self._body and (data := await self._body.read(READ_BYTES)):
                parser.write(data)
                if (other_bytes := other_bytes + len(data) - len(self._file)) > MAX_OTHER_BYTES:
                    raise InvalidRequest(f"the form is too large; {_USAGE}")
                yield bytes(self._file)
                self._file.clear()
        except FormParserError:
            raise InvalidRequest(f"the form is malformed; {_USAGE}") from None
        if not self._ended or "file" not in self.fields:
            raise InvalidRequest(_USAGE if self._ended else "the form is cut short", field="file")

    def _begin_part(self) -> None:
        self._part = bytearray()

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        if header.lower().startswith(b"content-disposition"):
            _, options = parse_options_header(header[len("content-disposition") :])
            name = options.get(b"name", b"").decode(errors="replace")
            if name == "file":
                if name in self.fields:
                    raise InvalidRequest("send one file at a time", field="file")
                self.file_name = options.get(b"filename", b"").decode(errors="replace")
                self._part = self._file
            self.fields[name] = self._part
