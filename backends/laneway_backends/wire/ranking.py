"""Reads a reply of `/rerank`. It does no I/O."""

import msgspec

from laneway.adapter import BackendError, Ranking, Usage
from laneway_backends.wire.chunks import extras_of_whole


class _Result(msgspec.Struct):
    index: int
    relevance_score: float


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    total_tokens: int | None = None


class _Reply(msgspec.Struct):
    results: list[_Result]
    usage: _Usage | None = None


def read_ranking(content: bytes | bytearray, document_count: int) -> Ranking:
    try:
        reply = msgspec.json.decode(content, type=_Reply)
        extras = extras_of_whole(content, "results")
    except (ValueError, RecursionError) as error:
        raise BackendError("it sent a malformed ranking", detail=str(error)) from None
    scores = {result.index: result.relevance_score for result in reply.results}
    if sorted(scores) != list(range(document_count)):
        raise BackendError(f"it did not send one score for each of {document_count} documents")
    tokens = reply.usage and (reply.usage.prompt_tokens or reply.usage.total_tokens)
    return Ranking(
        [scores[index] for index in range(document_count)],
        Usage(tokens, 0) if tokens else None,
        extras,
    )
