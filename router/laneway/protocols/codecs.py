"""The codec of each route that both the HTTP server and batch jobs serve."""

from collections.abc import Callable
from functools import partial

from laneway.core.request import Call, Operation
from laneway.protocols.openai.embeddings import read_embeddings
from laneway.protocols.openai.replies import ChatWriter, TextWriter
from laneway.protocols.openai.requests import read_call
from laneway.protocols.openai.transcripts import read_transcription
from laneway.protocols.rerank import read_rerank
from laneway.protocols.vllm import read_generate
from laneway.protocols.writer import WholeWriter, Writer

#: Takes a body, its headers and the request's id. A call that streams comes with a `Writer`.
Codec = Callable[[bytes, dict[str, str], str], tuple[Call, WholeWriter]]


def _read_completion(
    chat: bool, body: bytes, headers: dict[str, str], request_id: str
) -> tuple[Call, Writer]:
    call, include_usage = read_call(body, headers, chat)
    return call, (ChatWriter if chat else TextWriter)(request_id, call.request.model, include_usage)


CODECS: dict[str, Codec] = {
    "/v1/chat/completions": partial(_read_completion, True),
    "/v1/completions": partial(_read_completion, False),
    "/v1/embeddings": read_embeddings,
    "/v1/rerank": read_rerank,
    "/v1/audio/transcriptions": partial(read_transcription, Operation.TRANSCRIPTION),
    "/v1/audio/translations": partial(read_transcription, Operation.TRANSLATION),
    "/inference/v1/generate": read_generate,
}
