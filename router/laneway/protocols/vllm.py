"""vLLM's routes for token ids: `/inference/v1/generate` and `/tokenize`."""

from typing import Any

from laneway.core.events import Delta
from laneway.core.parameters import checked
from laneway.core.request import ONLY_MODEL, Call, build_generate_request, build_request
from laneway.protocols.body import decode_body
from laneway.protocols.envelope import Echoed, Envelope
from laneway.protocols.openai.replies import TextWriter
from laneway.protocols.openai.requests import StreamOptions
from laneway.protocols.writer import Json, Writer


class _Generate(Envelope, kw_only=True):
    token_ids: list[int]
    sampling_params: dict[str, Any] = {}
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    request_id: Echoed | None = None


class _Tokenize(Envelope):
    prompt: str | None = None
    messages: list[Any] | None = None


def read_generate(body: bytes, headers: dict[str, str], request_id: str) -> tuple[Call, Writer]:
    fields = decode_body(body, headers)
    asked: _Generate = checked(fields | {"model": fields.get("model") or ONLY_MODEL}, _Generate, "")
    parameters = asked.parameters(fields)
    request = build_generate_request(
        asked.model, asked.token_ids, asked.sampling_params, parameters
    )
    include_usage = bool(asked.stream_options and asked.stream_options.include_usage)
    writer = _TokenWriter(asked.request_id or request_id, fields.get("model") or "", include_usage)
    return asked.call(request, bool(asked.stream), headers), writer


def read_tokenize(body: bytes, headers: dict[str, str]) -> Call:
    fields = decode_body(body, headers)
    asked: _Tokenize = checked(fields | {"model": fields.get("model") or ONLY_MODEL}, _Tokenize, "")
    parameters = asked.parameters(fields)
    request = build_request(asked.model, asked.messages, asked.prompt, None, parameters)
    return asked.call(request, False, headers)


class _TokenWriter(TextWriter):
    """A choice's token ids and log probabilities are among its extras."""

    def _own_fields(self, request_id: str, model: str, is_whole: bool) -> Json:
        named = {"model": model or None, "created": self._created} if is_whole else {}
        return {"request_id": request_id} | named

    def _chunk_choice(self, delta: Delta, reason: str | None) -> Json:
        choice: Json = {"token_ids": []} | super()._chunk_choice(delta, reason)
        return {name: value for name, value in choice.items() if name != "text" or value}
