"""Reads a multipart form that has one file, piece by piece. It does no I/O."""

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from laneway.core.errors import InvalidRequest

MAX_OTHER_BYTES = 64 << 10
#: The most to feed at once, so that a form of many small parts is refused early.
READ_BYTES = 128 << 10


def is_form(headers: dict[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("multipart/form-data")


class Form:
    def __init__(self, headers: dict[str, str], other_field: str) -> None:
        """`other_field` is one that the route needs beside `file`, for its errors to name."""
        self._usage = f"send multipart/form-data with the fields `file` and `{other_field}`"
        boundary = parse_options_header(headers.get("content-type"))[1].get(b"boundary")
        if not (is_form(headers) and boundary):
            raise InvalidRequest(self._usage)
        self.file_name: str | None = None
        self._fields: list[tuple[str, bytearray]] = []
        self._header, self._file, self._part = bytearray(), bytearray(), bytearray()
        self._boundary, self._other_bytes, self._has_ended = boundary, 0, False
        self._parser: MultipartParser | None = None

    def feed(self, data: bytes) -> bytes:
        """Takes the next piece of the body, and returns the next piece of the file."""
        try:
            self._parser = self._parser or self._new_parser()
            self._parser.write(data)
        except FormParserError:
            raise InvalidRequest(f"the form is malformed; {self._usage}") from None
        piece = bytes(self._file)
        self._file.clear()
        self._other_bytes += len(data) - len(piece)
        if self._other_bytes > MAX_OTHER_BYTES:
            most = f"{MAX_OTHER_BYTES >> 10} KiB"
            raise InvalidRequest(f"the form is too large: beside its file, it may have {most}")
        return piece

    def end(self) -> list[tuple[str, str]]:
        """Returns each other field's name and value, or raises if the form is not whole."""
        self._parser = None  # It refers back to this object.
        if not self._has_ended or self.file_name is None:
            cause = self._usage if self._has_ended else "the form is cut short"
            raise InvalidRequest(cause, field="file")
        return [(name, value.decode(errors="replace")) for name, value in self._fields]

    def _new_parser(self) -> MultipartParser:
        return MultipartParser(
            self._boundary,
            {
                "on_part_begin": self._begin_part,
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_header,
                "on_header_end": self._end_header,
                "on_part_data": lambda data, start, end: self._part.extend(data[start:end]),
                "on_end": lambda: setattr(self, "_has_ended", True),
            },
        )

    def _begin_part(self) -> None:
        self._part = bytearray()

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _end_header(self) -> None:
        header, self._header = bytes(self._header), bytearray()
        if header.lower().startswith(b"content-disposition"):
            _, options = parse_options_header(header[len("content-disposition") :])
            if (name := options.get(b"name", b"").decode(errors="replace")) != "file":
                self._fields.append((name, self._part))
            elif self.file_name is not None:
                raise InvalidRequest("send one file at a time", field="file")
            else:
                self.file_name = options.get(b"filename", b"").decode(errors="replace")
                self._part = self._file
