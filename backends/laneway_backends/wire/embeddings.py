"""Reads a reply of embeddings, in base64 or in floats. It does no I/O."""

import struct

import msgspec

from laneway.adapter import BackendError, Embeddings
from laneway_backends.wire.usage import read_whole

MAX_EMBEDDINGS_BYTES = 128 << 20  # 2,048 vectors of 8,192 dimensions are 86 MiB in base64.


class _Entry(msgspec.Struct):
    embedding: bytes | list[float]
    index: int | None = None

    def vector(self) -> bytes:
        if isinstance(self.embedding, bytes):
            return self.embedding
        return struct.pack(f"<{len(self.embedding)}f", *self.embedding)


class _Reply(msgspec.Struct):
    data: list[_Entry]


def read_embeddings(
    content: bytes | bytearray, input_count: int, is_float32: bool = True
) -> Embeddings:
    try:
        reply = msgspec.json.decode(content, type=_Reply)
        for place, entry in enumerate(reply.data):  # Gemini leaves out an index of 0, or them all.
            entry.index = place if entry.index is None else entry.index
        entries = sorted(reply.data, key=lambda entry: entry.index or 0)
        vectors = [entry.vector() for entry in entries]
        usage, extras = read_whole(content, "data")
    except (ValueError, OverflowError, RecursionError) as error:
        raise BackendError("it sent malformed embeddings", detail=str(error)) from None
    if [entry.index for entry in entries] != list(range(input_count)):
        raise BackendError(f"it did not send one vector for each of {input_count} inputs")
    size = len(vectors[0])
    if not size or (is_float32 and size % 4) or any(len(vector) != size for vector in vectors):
        raise BackendError("its vectors are not 32-bit floats of one length")
    return Embeddings(vectors, usage, extras)
