"""Reads a reply of embeddings, in base64 or in floats. It does no I/O."""

import struct

import msgspec

from laneway.adapter import BackendError, Embeddings
from laneway_backends.wire.chunks import TokenCounts, extras_of_whole

MAX_EMBEDDINGS_BYTES = 128 << 20  # 2,048 vectors of 8,192 dimensions are 86 MiB in base64.


class _Entry(msgspec.Struct):
    embedding: bytes | list[float]
    index: int = 0

    def vector(self) -> bytes:
        if isinstance(self.embedding, bytes):
            return self.embedding
        return struct.pack(f"<{len(self.embedding)}f", *self.embedding)


class _Reply(msgspec.Struct):
    data: list[_Entry]
    usage: TokenCounts | None = None


def read_embeddings(content: bytes | bytearray, input_count: int) -> Embeddings:
    try:
        reply = msgspec.json.decode(content, type=_Reply)
        entries = sorted(reply.data, key=lambda entry: entry.index)
        vectors = [entry.vector() for entry in entries]
        extras = extras_of_whole(content, "data")
    except (ValueError, OverflowError, RecursionError) as error:
        raise BackendError("it sent malformed embeddings", detail=str(error)) from None
    if [entry.index for entry in entries] != list(range(input_count)):
        raise BackendError(f"it did not send one vector for each of {input_count} inputs")
    if any(not vector or len(vector) % 4 or len(vector) != len(vectors[0]) for vector in vectors):
        raise BackendError("its vectors are not 32-bit floats of one length")
    return Embeddings(vectors, reply.usage.read() if reply.usage else None, extras)
