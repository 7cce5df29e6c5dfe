"""Any server that speaks the OpenAI API. It is sent every parameter, and may refuse some."""

from collections.abc import Awaitable, Callable
from functools import partial
from ipaddress import ip_address
from typing import Annotated, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator

from laneway.adapter import (
    BackendSettings,
    Capabilities,
    Embeddings,
    Finish,
    InvalidRequest,
    Overloaded,
    Ranking,
    Receiver,
    Request,
    Status,
)
from laneway_backends.wire.compatible import CompatibleAdapter, plain_base_url, with_version
from laneway_backends.wire.failures import NoRoute, StatusOverride
from laneway_backends.wire.rate_limits import MINUTE_S, LimitHeader

T = TypeVar("T")

_PRIVATE_DOMAINS = (".local", ".internal", ".svc", ".lan", ".localhost")


class OpenAISettings(BackendSettings):
    url: Annotated[str, AfterValidator(partial(plain_base_url, query=r"(api-version=[\w.-]+)?"))]
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"

    def is_hosted(self) -> bool:
        """Counts a server as hosted in doubt, so that `require: [owned]` errs on the safe side."""
        host = urlsplit(self.url).hostname or ""
        try:
            private = ip_address(host).is_private
        except ValueError:
            private = "." not in host or host.endswith(_PRIVATE_DOMAINS)
        return self.price.metered or not private


class OpenAIAdapter(CompatibleAdapter):
    Settings = OpenAISettings
    limit_headers = (
        LimitHeader("tokens", "tokens", MINUTE_S),
        LimitHeader("requests", "requests", MINUTE_S),
    )
    harmless_statuses = (404, 405, 429)  # Not every server has a model list.

    status_overrides = (StatusOverride(503, Overloaded, "server busy"),)  # Ollama's full queue.
    learns_reasoning_key = True

    def __init__(self, settings: OpenAISettings) -> None:
        super().__init__(settings, settings.url)
        self.max_tokens_field = settings.max_tokens_field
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
        return Capabilities(operations=frozenset({"rerank"}))

    async def probe(self) -> Status:
        return await self._finding_routes(super().probe, proves=False)

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        return await self._finding_routes(partial(super().generate, request, receiver))

    async def embed(self, request: Request, receiver: Receiver) -> Embeddings:
        return await self._finding_routes(partial(super().embed, request, receiver))

    async def rerank(self, request: Request, receiver: Receiver) -> Ranking:
        try:
            return await self._finding_routes(partial(super().rerank, request, receiver))
        except NoRoute:
            raise InvalidRequest("the backend does not rerank", field="model") from None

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
