"""The body and the reply of `/v1/embeddings`."""

import base64
from typing import Any, Literal

from laneway.core.events import Reply, vector_floats
from laneway.core.extras import Extras
from laneway.core.parameters import checked
from laneway.core.request import Call, build_embedding_request
from laneway.protocols.body import decode_body
from laneway.protocols.envelope import Envelope
from laneway.protocols.writer import Json, WholeWriter, encode


class _Embedding(Envelope, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None


def read_embeddings(body: bytes, headers: dict[str, str], _: str) -> tuple[Call, WholeWriter]:
    fields = decode_body(body, headers)
    envelope: _Embedding = checked(fields, _Embedding, "")
    parameters = envelope.parameters(fields)
    as_base64 = envelope.encoding_format == "base64"
    if as_base64 and parameters.keys() & {"embed_dtype", "endianness"}:
        parameters["encoding_format"] = "base64"  # The vectors then stay as the backend packs them.
    request = build_embedding_request(envelope.model, envelope.input, parameters)
    return envelope.call(request, False, headers), _EmbeddingWriter(envelope.model, as_base64)


def with_input_usage(body: Json, reply: Reply) -> Json:
    """Completes the body of a reply that has no tokens of its own."""
    extras = next(filter(None, reply.finish.extras), Extras())
    tokens = reply.finish.usage.prompt_tokens if reply.finish.usage else 0
    usage = extras.usage | {"prompt_tokens": tokens, "total_tokens": tokens}
    return extras.reply | body | {"usage": usage}


class _EmbeddingWriter(WholeWriter):
    def __init__(self, model: str, as_base64: bool) -> None:
        self._model, self._as_base64 = model, as_base64

    def whole(self, reply: Reply) -> bytes:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(reply.vectors)
        ]
        return encode(
            with_input_usage({"object": "list", "model": self._model, "data": data}, reply)
        )

    def _encoded(self, vector: bytes) -> str | tuple[float, ...]:
        return base64.b64encode(vector).decode() if self._as_base64 else vector_floats(vector)
