"""Reads a reply of `/rerank`. It does no I/O."""

import msgspec

from laneway.adapter import BackendError, Ranking
from laneway_backends.wire.usage import read_whole


class _Result(msgspec.Struct):
    index: int
    relevance_score: float | None = None
    score: float | None = None


class _Reply(msgspec.Struct):
    results: list[_Result] = []
    #: Voyage's name for them.
    data: list[_Result] = []


def read_ranking(content: bytes | bytearray, document_count: int) -> Ranking:
    try:
        reply = msgspec.json.decode(content, type=_Reply)
        usage, extras = read_whole(content, "results", "data")
    except (ValueError, RecursionError) as error:
        raise BackendError("it sent a malformed ranking", detail=str(error)) from None
    scores = {
        result.index: score
        for result in reply.results or reply.data
        if (score := result.score if result.relevance_score is None else result.relevance_score)
        is not None
    }
    if sorted(scores) != list(range(document_count)):
        raise BackendError(f"it did not send one score for each of {document_count} documents")
    return Ranking([scores[index] for index in range(document_count)], usage, extras)
