"""The body and the reply of `/v1/embeddings`."""

import base64
from typing import Any, Literal

import msgspec

from laneway.core.events import Reply, vector_floats
from laneway.core.parameters import GATEWAY_FIELDS, checked
from laneway.core.request import Call, build_embedding_request
from laneway.protocols.openai.requests import Envelope, decode_body


class _Embedding(Envelope, kw_only=True):
    input: Any
    encoding_format: Literal["float", "base64"] | None = None


def read_embedding_call(body: bytes, headers: dict[str, str]) -> tuple[Call, bool]:
    """Returns the call, and whether its vectors are wanted in base64."""
    fields = decode_body(body, headers)
    envelope: _Embedding = checked(fields, _Embedding, "")
    own = GATEWAY_FIELDS.union(_Embedding.__struct_fields__)
    parameters = {name: value for name, value in fields.items() if name not in own}
    request = build_embedding_request(envelope.model, envelope.input, parameters)
    call = envelope.call(request, False, headers)
    return call, envelope.encoding_format == "base64"


def embeddings_body(reply: Reply, model: str, as_base64: bool) -> bytes:
    def encoded(vector: bytes) -> str | tuple[float, ...]:
        if as_base64:
            return base64.b64encode(vector).decode()
        return vector_floats(vector)

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(vector)}
        for index, vector in enumerate(reply.vectors)
    ]
    tokens = reply.finish.usage.prompt_tokens if reply.finish.usage else 0
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return msgspec.json.encode({"object": "list", "model": model, "data": data, "usage": usage})
