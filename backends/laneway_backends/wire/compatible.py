"""An adapter for the OpenAI API as most servers speak it. Subclasses state only what differs."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar
from urllib.parse import urlsplit

import msgspec
from pydantic import AfterValidator

from laneway.adapter import (
    Adapter,
    BackendError,
    BackendSettings,
    Capabilities,
    Embeddings,
    Finish,
    Message,
    Operation,
    Receiver,
    Request,
    Status,
    message_text,
    split_url,
)
from laneway_backends.wire.embeddings import MAX_EMBEDDINGS_BYTES, read_embeddings
from laneway_backends.wire.endpoint import BufferedReply, Endpoint
from laneway_backends.wire.failures import StatusOverride, http_failure
from laneway_backends.wire.models import read_models
from laneway_backends.wire.rate_limits import LimitHeader, read_rate_limits
from laneway_backends.wire.reply import ReplyReader

_encode = msgspec.json.Encoder().encode


def _base_url(text: str) -> str:
    """Normalizes the URL to which `/chat/completions` is added, with `/v1` if it has no version."""
    parts = split_url(text)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("a URL may not hold a password or a query; name a key with api_key_env")
    if parts.scheme not in ("http", "https"):
        raise ValueError("expected an address such as http://gpu-a:8000")
    if not re.fullmatch(r"[!-~]+", parts.netloc + parts.path):
        raise ValueError("a URL may hold only ASCII, and no spaces")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc}{path}{'' if re.search(r'/v[0-9]', path) else '/v1'}"


BaseUrl = Annotated[str, AfterValidator(_base_url)]


class CompatibleAdapter(Adapter):
    max_tokens_field: str = "max_tokens"
    #: Answers to a request for the model list that show the server to be alive all the same.
    harmless_statuses: ClassVar[tuple[int, ...]] = (429,)
    limit_headers: ClassVar[Sequence[LimitHeader]] = ()
    status_overrides: ClassVar[Sequence[StatusOverride]] = ()
    #: Whether it goes on with a final assistant message unasked, rather than answering it.
    prefills: ClassVar[bool] = False
    #: The keys that a message may keep. None passes them all.
    message_keys: ClassVar[frozenset[str] | None] = None

    def __init__(self, settings: BackendSettings, url: str) -> None:
        key = settings.api_key()
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.endpoint = Endpoint(url, headers, settings.ssl_context(), settings.address())
        self.base_path = urlsplit(url).path
        self._has_models = bool(settings.models)

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities()

    async def probe(self) -> Status:
        reply = await self.endpoint.get(f"{self.base_path}/models")
        if reply.status in self.harmless_statuses and self._has_models:
            return Status(models={})
        if reply.status == 404:
            raise BackendError(f"it has no {self.base_path}/models; is its url right?")
        if reply.status != 200:
            raise http_failure(reply.status, {}, bytes(reply.content))
        try:
            return Status(models=read_models(reply.content))
        except ValueError:
            raise BackendError(f"{self.base_path}/models is not a list of models") from None

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        route = "/chat/completions" if request.operation is Operation.CHAT else "/completions"
        reader = ReplyReader(
            receiver, request.choice_count, self.limit_headers, self.status_overrides
        )
        body = self.body(request)
        if not body["stream"]:
            receiver.not_streamed()
        try:
            await self.endpoint.post(
                self.base_path + route, _encode(body), reader, request.traceparent
            )
        except BackendError:
            if not reader.whole:  # Otherwise only the usage was lost.
                raise
        return reader.finish()

    async def embed(self, request: Request, receiver: Receiver) -> Embeddings:
        reply, body = BufferedReply(MAX_EMBEDDINGS_BYTES), _encode(self.embedding_body(request))
        await self.endpoint.post(f"{self.base_path}/embeddings", body, reply, request.traceparent)
        if limits := read_rate_limits(reply.headers, self.limit_headers):
            receiver.rate_limits(limits)
        if reply.status != 200:
            raise http_failure(
                reply.status, reply.headers, bytes(reply.content), self.status_overrides
            )
        return read_embeddings(reply.content, len(request.prompt or ()))

    async def close(self) -> None:
        self.endpoint.close()

    def body(self, request: Request) -> dict[str, Any]:
        """Builds the request's body. It always streams, so that the gateway sees progress."""
        body = dict(request.parameters)
        for neutral in self.capabilities(request.model).missing(frozenset(body) - request.features):
            del body[neutral]
        body |= {"model": request.model, "stream": True, "stream_options": {"include_usage": True}}
        if request.operation is Operation.CHAT:
            body["messages"] = self.history(self._conversation(request))
        else:
            body["prompt"] = request.prompt
            if body.pop("logprobs", False):
                body["logprobs"] = body.pop("top_logprobs", 0)
        if request.max_tokens is not None:
            field = self.max_tokens_field if request.operation is Operation.CHAT else "max_tokens"
            body[field] = request.max_tokens
        return body

    def embedding_body(self, request: Request) -> dict[str, Any]:
        """Builds a body that asks for base64, a quarter of the size of floats in JSON."""
        asked = {k: v for k, v in request.parameters.items() if k in request.features}
        return asked | {
            "model": request.model,
            "input": request.prompt,
            "encoding_format": "base64",
        }

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Leaves out what a strict server would reject and what changes no answer."""
        if self.message_keys is None:
            return messages
        keys = self.message_keys
        return [{k: v for k, v in m.items() if k in keys and v not in (None, [])} for m in messages]

    def _conversation(self, request: Request) -> Sequence[Message]:
        if not request.reply_so_far:
            return request.messages
        *earlier, last = request.messages
        prefilled = self.prefills or request.parameters.get("continue_final_message")
        if prefilled and last["role"] == "assistant":  # The caller began this reply itself.
            return [*earlier, last | {"content": message_text(last) + request.reply_so_far}]
        return [*request.messages, {"role": "assistant", "content": request.reply_so_far}]
