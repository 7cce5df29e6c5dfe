"""Any server that speaks the OpenAI API. It is sent nearly every parameter, and may refuse some."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, ValidationInfo

from laneway.adapter import (
    Capabilities,
    Embeddings,
    Finish,
    InvalidRequest,
    NoRoute,
    Operation,
    Overloaded,
    Ranking,
    Receiver,
    Request,
    Status,
    Tags,
    is_metered,
)
from laneway_backends.azure import OPENAI_SCOPE, AzureSettings
from laneway_backends.wire.compatible import CompatibleAdapter
from laneway_backends.wire.engine import UNSAFE_PARAMETERS
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.rate_limits import MINUTE_S, LimitHeader
from laneway_backends.wire.tenancy import tenant_id
from laneway_backends.wire.urls import has_private_host, plain_base_url, with_version

T = TypeVar("T")

# The providers that keep caches apart by a field of their own.
_CACHE_FIELDS = {"api.deepseek.com": "user_id", "api.fireworks.ai": "prompt_cache_isolation_key"}
_CAPABILITIES = Capabilities(
    lacks=UNSAFE_PARAMETERS,
    operations=frozenset({"rerank", "transcription", "translation", "speech"}),
)


def _url(text: str, info: ValidationInfo) -> str:
    return plain_base_url(text, info, query=r"(api-version=[\w.-]+)?")


class OpenAISettings(AzureSettings):
    url: Annotated[str, AfterValidator(_url)]
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    #: The values of `service_tier` that are passed on. The others cost more than `price` says.
    service_tiers: Tags = ("auto", "default", "flex")

    def is_hosted(self) -> bool:
        """Counts a server as hosted in doubt, so that `require: [owned]` errs on the safe side."""
        return self.entra or is_metered(self) or not has_private_host(self.url)


class OpenAIAdapter(CompatibleAdapter):
    Settings = OpenAISettings
    limit_headers = (
        LimitHeader("tokens", "tokens", MINUTE_S),
        LimitHeader("requests", "requests", MINUTE_S),
    )
    harmless_statuses = (404, 405, 429)  # Not every server has a model list.

    status_overrides = (StatusOverride(503, Overloaded, "server busy"),)  # Ollama's full queue.
    learns_reasoning_key = takes_cache_marks = True

    def __init__(self, settings: OpenAISettings) -> None:
        super().__init__(settings, settings.url, settings.credentials(OPENAI_SCOPE))
        self.max_tokens_field = settings.max_tokens_field
        self._service_tiers = settings.service_tiers
        self._cache_field = _CACHE_FIELDS.get(urlsplit(settings.url).hostname or "")
        bare = self.base_path.removesuffix("/chat/completions")
        is_exact = bare != self.base_path or "/deployments/" in bare
        #: Where its routes may be, the likeliest first. One is left once a request has been served.
        self._base_paths = list(dict.fromkeys((bare, with_version(bare))))[:: 1 if is_exact else -1]
        self.base_path = self._base_paths[0]

    def key_headers(self, key: str, url: str) -> dict[str, str]:
        """Azure takes a key as `api-key`, and as a bearer only on its newer routes."""
        parts, bearer = urlsplit(url), super().key_headers(key, url)
        if key.startswith("eyJ"):  # An Entra token.
            return bearer
        if parts.query or "/deployments/" in parts.path:
            return {"api-key": key}
        return bearer | {"api-key": key} if parts.path.startswith("/openai") else bearer

    def capabilities(self, model: str) -> Capabilities:
        return _CAPABILITIES

    def hint_fields(self, request: Request) -> dict[str, Any]:
        """Passes on the caller's tier and ids. A tenant's cache key is sent even unasked."""
        given, salt = request.hints, request.cache_salt
        fields: dict[str, Any] = {}
        ids = {} if request.operation is Operation.RERANK else {"user": given.get("user")}
        if request.operation is Operation.CHAT:
            if given.get("service_tier") in self._service_tiers:
                fields["service_tier"] = given["service_tier"]
            if request.metadata and request.parameters.get("store"):
                fields["metadata"] = dict(request.metadata)
            ids["safety_identifier"] = given.get("safety_identifier")
            ids["prompt_cache_key"] = given.get("prompt_cache_key") or salt
        if salt and (own := self._cache_field) and not request.operation.has_no_reply_tokens:
            ids[own] = request.parameters.get(own) or salt
        fields |= {name: tenant_id(salt, value) for name, value in ids.items() if value}
        return fields | ({"cache_salt": salt} if salt and self.takes_salt else {})

    async def probe(self) -> Status:
        return await self._finding_routes(super().probe, proves=False)

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        return await self._finding_routes(partial(super().generate, request, receiver))

    async def embed(self, request: Request, receiver: Receiver) -> Embeddings:
        return await self._finding_routes(partial(super().embed, request, receiver))

    async def rerank(self, request: Request, receiver: Receiver) -> Ranking:
        return await self._if_served("rerank", partial(super().rerank, request, receiver))

    async def transcribe(self, request: Request, receiver: Receiver) -> Finish:
        return await self._if_served("transcribe", partial(super().transcribe, request, receiver))

    async def speak(self, request: Request, receiver: Receiver) -> Finish:
        return await self._if_served("speak", partial(super().speak, request, receiver))

    async def _if_served(self, verb: str, call: Callable[[], Awaitable[T]]) -> T:
        """Makes a call that most servers have no route for, which is no fault of theirs."""
        try:
            return await self._finding_routes(call)
        except NoRoute:
            raise InvalidRequest(f"the backend does not {verb}", field="model") from None

    async def _finding_routes(self, call: Callable[[], Awaitable[T]], proves: bool = True) -> T:
        """Makes a call, and after a 404, again at the other place where its routes may be."""
        tried = self.base_path
        try:
            answer = await call()
        except NoRoute:
            if not (others := [path for path in self._base_paths if path != tried]):
                raise
            self.base_path = tried = others[0]
            answer = await call()
        if proves:
            self.base_path, self._base_paths = tried, [tried]
        return answer
