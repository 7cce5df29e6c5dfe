"""The body and the reply of `/v1/rerank`, in the shape that vLLM, Jina and Cohere share."""

from typing import Annotated, Any

from msgspec import Meta

from laneway.core.choices import best_first
from laneway.core.errors import InvalidRequest, quote
from laneway.core.events import Reply
from laneway.core.parameters import checked
from laneway.core.request import Call, build_rerank_request
from laneway.protocols.agent_request import refuse_unserved
from laneway.protocols.body import decode_body
from laneway.protocols.envelope import Envelope
from laneway.protocols.openai.embeddings import with_input_usage
from laneway.protocols.writer import WholeWriter, encode


class _Rerank(Envelope, kw_only=True):
    query: str
    documents: str | list[str | dict[str, Any]]
    rank_fields: Annotated[list[str], Meta(max_length=64)] | None = None
    top_n: Annotated[int, Meta(ge=0)] | None = None
    return_documents: bool | None = None


def read_rerank(body: bytes, headers: dict[str, str], request_id: str) -> tuple[Call, WholeWriter]:
    fields = decode_body(body, headers)
    asked: _Rerank = checked(fields, _Rerank, "")
    refuse_unserved(fields, ["relevant_spans"])
    parameters = asked.parameters(fields)
    documents = [asked.documents] if isinstance(asked.documents, str) else asked.documents
    keys = list(dict.fromkeys(asked.rank_fields or ["text"]))
    texts = [_text(each, keys, f"documents[{place}]") for place, each in enumerate(documents)]
    request = build_rerank_request(asked.model, asked.query, texts, parameters)
    shown = texts if asked.return_documents is not False else []
    return asked.call(request, False, headers), _RerankWriter(request_id, asked, shown)


def _text(document: str | dict[str, Any], keys: list[str], field: str) -> str:
    """Returns a document's text, which for an object is the values of `keys`, one to a line."""
    if isinstance(document, str):
        return document
    if not (texts := [checked(document[k], str, f"{field}.{k}") for k in keys if k in document]):
        raise InvalidRequest(f"{field} needs the field {quote(keys[0])}", field=field)
    return "\n".join(texts)


class _RerankWriter(WholeWriter):
    def __init__(self, request_id: str, asked: _Rerank, texts: list[str]) -> None:
        self._head = {"id": f"rerank-{request_id}", "model": asked.model}
        self._top_n, self._texts = asked.top_n, texts

    def whole(self, reply: Reply) -> bytes:
        results: list[dict[str, Any]] = [
            {"index": index, "relevance_score": reply.scores[index]}
            | ({"document": {"text": self._texts[index]}} if self._texts else {})
            for index in best_first(reply.scores, self._top_n)
        ]
        return encode(with_input_usage(self._head | {"results": results}, reply))
