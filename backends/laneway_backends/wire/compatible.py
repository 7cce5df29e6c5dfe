"""An adapter for the OpenAI API as most servers speak it. Subclasses state only what differs."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from laneway.adapter import (
    Adapter,
    Audio,
    BackendError,
    BackendSettings,
    BadReply,
    Capabilities,
    ContextTooLong,
    Embeddings,
    Finish,
    GatewayError,
    InvalidRequest,
    Message,
    NoRoute,
    Operation,
    Ranking,
    Receiver,
    Request,
    Status,
    is_metered,
    message_text,
)
from laneway_backends.wire.audio import AudioReader, SpeechReader, TranscriptReader, form_body
from laneway_backends.wire.credentials import Credentials
from laneway_backends.wire.embeddings import MAX_EMBEDDINGS_BYTES, read_embeddings
from laneway_backends.wire.endpoint import BufferedReply, Endpoint
from laneway_backends.wire.failures import NotAllowed, StatusOverride, http_failure
from laneway_backends.wire.history import (
    is_plain_text,
    without_cache_marks,
    without_developer,
    without_signatures,
)
from laneway_backends.wire.models import read_models
from laneway_backends.wire.quirks import REASONING_CONTENT, Body, Quirk, Quirks, unstreamed
from laneway_backends.wire.ranking import read_ranking
from laneway_backends.wire.rate_limits import LimitHeader, read_rate_limits
from laneway_backends.wire.reply import ReplyReader
from laneway_backends.wire.tenancy import with_tenant_media, with_tenant_uuids

# A prompt has at most a token for each byte, and these. That will do for this share of a context.
SPECIAL_TOKENS, ROUGH_SHARE = 8, 1 / 16
# A shorter key is a placeholder, such as `EMPTY`, and may be a word of any message.
MIN_SECRET_CHARS = 8

_encode = msgspec.json.Encoder().encode


_ROUTES = {Operation.CHAT: "/chat/completions", Operation.COMPLETION: "/completions"}
# Engines refuse to stream with the first, and leave part of the reply out with the second.
_NEVER_STREAMED = frozenset(
    {"prompt_logprobs", "prompt_logprob_token_ids", "use_beam_search", "best_of"}
)
_BETTER_WHOLE = frozenset({"generate", "return_token_ids", "echo", "modalities", "audio"})
# These shape only the base64 that a caller asks for. Floats are the same with or without them.
_PACKING = frozenset({"embed_dtype", "endianness"})

T = TypeVar("T")


class CompatibleAdapter(Adapter):
    max_tokens_field: str = "max_tokens"
    #: Answers to a request for the model list that show the server to be alive all the same.
    harmless_statuses: ClassVar[tuple[int, ...]] = (429,)
    probe_overrides: ClassVar[Sequence[StatusOverride]] = ()
    models_query: ClassVar[str] = ""
    #: Sent with every call, unless the backend's `headers` give another value.
    fixed_headers: ClassVar[Mapping[str, str]] = {}
    limit_headers: ClassVar[Sequence[LimitHeader]] = ()
    status_overrides: ClassVar[Sequence[StatusOverride]] = ()
    #: Whether the server continues a final assistant message by default, instead of answering it.
    prefills: ClassVar[bool] = False
    #: Whether the name under which it sends reasoning is the one that it reads.
    learns_reasoning_key: ClassVar[bool] = False
    #: Whether it fits a developer's message in mid-conversation to its template by itself.
    knows_developer: ClassVar[bool] = False
    #: Whether it may have a use for marks such as `cache_control` within a request.
    takes_cache_marks: ClassVar[bool] = False

    def __init__(
        self, settings: BackendSettings, url: str, credentials: Credentials | None = None
    ) -> None:
        key, extra = settings.api_key(), settings.extra_headers()
        headers = {**self.fixed_headers, **(self.key_headers(key, url) if key else {}), **extra}
        context, address = settings.ssl_context(), settings.address()
        self.endpoint = Endpoint(url, headers, context, address, credentials)
        self._credentials, self._is_metered = credentials, is_metered(settings)
        # A server may quote a header's value without its first word, such as `Bearer`.
        self._secrets = [key, *extra.values(), *(v.rpartition(" ")[2] for v in extra.values())]
        #: The models that have shown that they sign their tool calls, as Gemini does.
        self._signers: set[str] = set()
        self.base_path = urlsplit(url).path
        self.model_names = list(dict.fromkeys(settings.models.values()))
        self._contexts: Mapping[str, int | None] = {}
        self._stated_contexts = {
            settings.models[model]: own.context_tokens for model, own in settings.per_model.items()
        }
        self._bills_by_length = bool(settings.price.per_audio_hour)
        self._billed_by_length = {
            settings.models[model]
            for model, own in settings.per_model.items()
            if own.price.per_audio_hour
        }
        self._quirks: dict[str, Quirks] = defaultdict(Quirks)
        #: Whether its list of models shows it to be an engine that takes a `cache_salt`.
        self.takes_salt = False

    def key_headers(self, key: str, url: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"}

    def capabilities(self, model: str) -> Capabilities:
        return Capabilities()

    async def probe(self) -> Status:
        reply = await self.endpoint.get(f"{self.base_path}/models{self.models_query}")
        if reply.status != 200:
            content, overrides = bytes(reply.content), self.probe_overrides
            error = http_failure(reply.status, reply.headers, content, overrides)
            # A key may be allowed to generate, and not to list models.
            is_harmless = reply.status in self.harmless_statuses or isinstance(error, NotAllowed)
            if is_harmless and self.model_names:
                warning = f"{self.base_path}/models answered with status {reply.status}"
                return Status(models={}, warning=warning)
            if reply.status == 404:
                raise NoRoute(f"it has no {self.base_path}/models; is its url right?")
            raise error
        try:
            listed = read_models(reply.content)
        except ValueError:
            raise BackendError(f"{self.base_path}/models is not a list of models") from None
        self._contexts, self.takes_salt = listed
        self.probed_page("/models", reply.content)
        return Status(models=self._contexts)

    def probed_page(self, route: str, content: bytearray) -> None:
        """Shows a subclass a page that a probe has fetched, so that it need not fetch it again."""

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        if request.operation is Operation.COMPLETION and request.max_tokens is None:
            request = replace(request, max_tokens=await self._room_for_reply(request))
        send = partial(self._generate, request, receiver)
        try:
            return await self._adapting(request, self.body(request), send)
        except InvalidRequest as refusal:
            if self.signs_calls(request.model) or "thought_signature" not in refusal.detail:
                raise
        self._signers.add(request.model)
        return await self._adapting(request, self.body(request), send)

    async def embed(self, request: Request, receiver: Receiver) -> Embeddings:
        send = partial(self._post_whole, f"{self.base_path}/embeddings", request, receiver)
        content = await self._adapting(request, body := self.embedding_body(request), send)
        return read_embeddings(content, len(request.prompt or ()), "embed_dtype" not in body)

    async def rerank(self, request: Request, receiver: Receiver) -> Ranking:
        send = partial(self._post_whole, f"{self.base_path}/rerank", request, receiver)
        content = await self._adapting(request, self.rerank_body(request), send)
        return read_ranking(content, len(request.prompt or ()))

    async def transcribe(self, request: Request, receiver: Receiver) -> Finish:
        assert request.audio
        fields = {**request.audio.fields, "model": request.model}
        if fields.get("response_format") in ("srt", "vtt"):  # The gateway writes these.
            fields["response_format"] = "verbose_json"
        elif fields.get("response_format", "json") in ("json", "text"):
            fields |= self.plain_transcript_fields(request, request.audio)
        reader = TranscriptReader(receiver, self.limit_headers, self.status_overrides)
        route = f"/audio/{request.operation}s"
        return await self._post_audio(route, request, reader, *form_body(fields, request.audio))

    async def speak(self, request: Request, receiver: Receiver) -> Finish:
        assert request.audio
        body = _encode({**request.audio.fields, "model": request.model, "input": request.prompt})
        reader = SpeechReader(receiver, self.limit_headers, self.status_overrides)
        return await self._post_audio("/audio/speech", request, reader, body, "application/json")

    async def close(self) -> None:
        self.endpoint.close()

    def body(self, request: Request) -> dict[str, Any]:
        """Builds the request's body. It streams if it can, so that the gateway sees progress."""
        body = dict(request.parameters)
        if neutral := body.keys() - request.features:
            for name in self.capabilities(request.model).missing(frozenset(neutral)):
                del body[name]
        body |= {"model": request.model, "stream": True, "stream_options": {"include_usage": True}}
        if request.operation is Operation.CHAT:
            messages = self._conversation(request) if request.reply_so_far else request.messages
            if not (is_plain := is_plain_text(messages)):
                messages = without_developer(messages, self.knows_developer)
                is_claude = self.takes_cache_marks and "claude" in request.model.lower()
                messages = without_signatures(messages, is_claude, self.signs_calls(request.model))
                if request.cache_salt:
                    messages = with_tenant_media(messages, request.cache_salt)
            body["messages"] = self.history(messages)
            if not self.takes_cache_marks and (request.parameters or not is_plain):
                body = without_cache_marks(body)
        elif request.operation is Operation.GENERATE:
            body["token_ids"] = request.prompt
            if parts := body.get("content_parts"):
                body["content_parts"] = with_tenant_uuids(parts, request.cache_salt)
            if request.max_tokens:
                body["sampling_params"] = body["sampling_params"] | {
                    "max_tokens": request.max_tokens
                }
        else:
            body |= {"prompt": request.prompt, "max_tokens": None}  # Left out, the limit is 16.
            if body.pop("logprobs", False):
                body["logprobs"] = body.pop("top_logprobs", 0)
        if request.max_tokens is not None and request.operation in _ROUTES:
            field = self.max_tokens_field if request.operation is Operation.CHAT else "max_tokens"
            body[field] = request.max_tokens
        return body if self.streams(request) else unstreamed(body)

    def streams(self, request: Request) -> bool:
        if not request.features.isdisjoint(_NEVER_STREAMED):
            return False
        return request.streaming or (
            request.features.isdisjoint(_BETTER_WHOLE)
            and all("function" in tool for tool in request.parameters.get("tools", ()))
        )

    def route_of(self, request: Request) -> str:
        return self.base_path + _ROUTES[request.operation]

    def rerank_body(self, request: Request) -> dict[str, Any]:
        asked = {
            k: v for k, v in request.parameters.items() if k in request.features or k == "query"
        }
        return asked | {"model": request.model, "documents": request.prompt}

    def embedding_body(self, request: Request) -> dict[str, Any]:
        """Builds a body that asks for base64, a quarter of the size of floats in JSON."""
        sent = (
            request.features
            if "encoding_format" in request.features
            else request.features - _PACKING
        )
        asked = {k: v for k, v in request.parameters.items() if k in sent}
        return asked | {
            "model": request.model,
            "input": request.prompt,
            "encoding_format": "base64",
        }

    def plain_transcript_fields(self, request: Request, audio: Audio) -> dict[str, str]:
        """Asks for a transcript with no times, in a form that tells its length if that is billed.

        Only a verbose translation has a length, and vLLM's streams have none. A header may
        state too little.
        """
        if self._is_metered and request.operation is Operation.TRANSLATION:
            return {"response_format": "verbose_json"}
        by_length = self._bills_by_length or request.model in self._billed_by_length
        needs_length = by_length or (self._is_metered and audio.size.is_estimate)
        streams = request.streaming and not needs_length
        return {"response_format": "json"} | ({"stream": "true"} if streams else {})

    def headers(self, request: Request) -> dict[str, str]:
        return {"traceparent": request.traceparent} if request.traceparent else {}

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Rewrites messages for what the server reads, and would reject."""
        return messages

    def signs_calls(self, model: str) -> bool:
        """Whether a model needs back the thought signatures that Gemini puts on its tool calls."""
        return model in self._signers or "gemini" in model.lower()

    def hide_secrets(self, error: GatewayError) -> None:
        """Removes the backend's key, token and extra headers from the server's own words."""
        grant = self._credentials and self._credentials.latest
        for secret in (*self._secrets, *(grant.secrets if grant else ())):
            if len(secret) >= MIN_SECRET_CHARS:
                error.detail = error.detail.replace(secret, "[hidden]")

    def hint_fields(self, request: Request) -> dict[str, Any]:
        """Returns fields that change no answer. Each is sent unless the server refuses it."""
        return {}

    def for_another_try(self, body: Body) -> Body:
        """Takes from a body that was refused whatever may be sent only once."""
        return body

    async def _adapting(
        self, request: Request, body: Body, send: Callable[[Body], Awaitable[T]]
    ) -> T:
        """Sends a body. If the server refuses it for a known quirk, adapts the body and sends it
        again.

        A quirk is remembered only once it has helped, so that no caller can teach a false one.
        """
        quirks, hints = self._quirks[request.model], self.hint_fields(request)
        body = quirks.adapt(body | hints)
        tried: list[Quirk] = []
        while True:
            try:
                answer = await send(body)
            except (BackendError, InvalidRequest) as refusal:
                self.hide_secrets(refusal)
                untried = (q for q in self._cures(request, body, refusal) if q not in tried)
                if not (quirk := next(untried, None)):
                    raise
                body = self.for_another_try(quirk.adapt(body))
                tried.append(quirk)
            else:
                if tried:
                    quirks.learn(*tried)
                quirks.note_accepted(body, hints)
                return answer

    def _cures(self, request: Request, body: Body, error: GatewayError) -> Iterator[Quirk]:
        if isinstance(error, InvalidRequest | NotAllowed) and not isinstance(error, ContextTooLong):
            hints = self.hint_fields(request)
            yield from self._quirks[request.model].find(request, body, hints, error)

    async def _generate(self, request: Request, receiver: Receiver, body: Body) -> Finish:
        keeps_aborts = request.operation is Operation.GENERATE or "return_token_ids" in body
        choice = body.get("tool_choice")
        reader = ReplyReader(
            receiver,
            request.choice_count,
            self.limit_headers,
            self.status_overrides,
            keeps_aborts,
            forces_tool=isinstance(choice, dict) and "function" in choice,
        )
        if not body["stream"]:
            receiver.not_streamed()
        try:
            await self.endpoint.post(
                self.route_of(request), _encode(body), reader, self.headers(request)
            )
        except (BackendError, InvalidRequest) as error:
            if not (reader.whole and isinstance(error, BackendError)):  # Or only usage was lost.
                if reader.has_begun and any(self._cures(request, body, error)):
                    cause = "it rejected the request after the reply had begun"
                    raise BadReply(cause, detail=error.detail) from None
                raise
        finish = reader.finish()
        if reader.reasoning_key and self.learns_reasoning_key:
            self._quirks[request.model].learn(REASONING_CONTENT)
        if reader.is_signed:
            self._signers.add(request.model)
        return finish

    async def _post_whole(
        self, path: str, request: Request, receiver: Receiver | None, body: Body
    ) -> bytearray:
        reply = BufferedReply(MAX_EMBEDDINGS_BYTES)
        await self.endpoint.post(path, _encode(body), reply, self.headers(request))
        if receiver and (limits := read_rate_limits(reply.headers, self.limit_headers)):
            receiver.rate_limits(limits)
        if reply.status != 200:
            raise http_failure(
                reply.status, reply.headers, bytes(reply.content), self.status_overrides
            )
        return reply.content

    async def _post_audio(
        self, route: str, request: Request, reader: AudioReader, body: bytes, media_type: str
    ) -> Finish:
        try:
            headers = self.headers(request)
            await self.endpoint.post(self.base_path + route, body, reader, headers, media_type)
            return reader.finish()
        except GatewayError as error:
            self.hide_secrets(error)
            raise

    async def _room_for_reply(self, request: Request) -> int | None:
        """Returns what a raw prompt leaves of the context. With no limit, servers stop at 16."""
        context = self._stated_contexts.get(request.model) or self._contexts.get(request.model)
        if not context:
            return None
        given: Any = request.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        longest = max(prompts, key=len)
        most = len(longest.encode()) + SPECIAL_TOKENS if isinstance(longest, str) else len(longest)
        if isinstance(longest, str) and most > context * ROUGH_SHARE:  # Then it is worth a count.
            tokens = await self.tokenize(replace(request, prompt=longest, parameters={}))
            most = tokens.count if tokens else most // 2
        return max(1, context - most)

    def _conversation(self, request: Request) -> Sequence[Message]:
        *earlier, last = request.messages
        prefilled = self.prefills or request.parameters.get("continue_final_message")
        if prefilled and last["role"] == "assistant":  # The caller began this reply itself.
            return [*earlier, last | {"content": message_text(last) + request.reply_so_far}]
        return [*request.messages, {"role": "assistant", "content": request.reply_so_far}]
