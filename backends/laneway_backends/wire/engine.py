"""What the servers that an operator runs have in common: a health check and load metrics."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import msgspec

from laneway.adapter import (
    BackendError,
    BackendSettings,
    Extras,
    InvalidRequest,
    Load,
    Request,
    Status,
    Tokens,
)
from laneway_backends.wire.compatible import CompatibleAdapter
from laneway_backends.wire.endpoint import BufferedReply
from laneway_backends.wire.failures import StatusOverride, http_failure
from laneway_backends.wire.load import LoadMetrics, read_load

T = TypeVar("T")

# These are within the 5 s of a health check. A scrape that gave up may still be costing the engine.
METRICS_TIMEOUT_S, PAGE_TIMEOUT_S, SCRAPE_AGAIN_S = 2.0, 1.0, 10.0
#: With these a caller could aim an engine at another host, or have it load other weights.
UNSAFE_PARAMETERS = frozenset(
    {"kv_transfer_params", "ec_transfer_params", "vllm_xargs", "extra_args"}
    | {"bootstrap_host", "lora_path"}
)

_NOT_OF_A_PROMPT = frozenset(
    {"stream", "stream_options", "cache_salt", "priority", "max_tokens", "echo", "cache_prompt"}
)


class _Tokenized(msgspec.Struct):
    count: int
    tokens: list[int] = []


def can_continue(model: str) -> bool:
    """An engine closes gpt-oss's last message whatever it is asked, and so answers afresh."""
    return "gpt-oss" not in model.lower()


class PrioritySettings(BackendSettings):
    #: Off by default, since an engine that does not schedule by priority may refuse one.
    send_priority: bool = False


class EngineAdapter(CompatibleAdapter):
    load_metrics: ClassVar[LoadMetrics]
    health_path: ClassVar[str] = "/health"
    # A chat model was asked to embed, or the reverse. That must not count against the engine.
    status_overrides: ClassVar[Sequence[StatusOverride]] = (
        StatusOverride(404, InvalidRequest, "^Not Found$"),
        StatusOverride(501, InvalidRequest),
    )

    _scrape_at = 0.0

    @property
    def root_path(self) -> str:
        return self.base_path.removesuffix("/v1")

    async def probe(self) -> Status:
        """Reads health, models and load. The model list alone answers even for a dead engine."""
        health = await self.endpoint.get(self.root_path + self.health_path)
        if health.status >= 500:
            raise BackendError(f"its health check answered with status {health.status}")
        listed = await super().probe()
        load, warning = await self._scrape(), listed.warning
        if health.status != 200:
            warning = f"{self.health_path} answered with status {health.status}"
        return Status(models=listed.models, load=load, warning=warning)

    async def optional_page(self, route: str, timeout_s: float) -> BufferedReply | None:
        """Gets a page that an engine can serve without. Returns None if it is slow or breaks."""
        with contextlib.suppress(TimeoutError, BackendError):
            async with asyncio.timeout(timeout_s):
                return await self.endpoint.get(self.root_path + route)
        return None

    async def _scrape(self) -> Load | None:
        if time.monotonic() < self._scrape_at:
            return None
        if metrics := await self.optional_page("/metrics", METRICS_TIMEOUT_S):
            return read_load(bytes(metrics.content), self.load_metrics)
        self._scrape_at = time.monotonic() + SCRAPE_AGAIN_S
        return None

    def body(self, request: Request) -> dict[str, Any]:
        return super().body(request) | self.gateway_fields(request)

    def embedding_body(self, request: Request) -> dict[str, Any]:
        return super().embedding_body(request) | self.gateway_fields(request)

    def rerank_body(self, request: Request) -> dict[str, Any]:
        return super().rerank_body(request) | self.gateway_fields(request)

    async def tokenize(self, request: Request) -> Tokens | None:
        raw = await self.ask("/tokenize", self.prompt_fields(request), dict[str, Any])
        try:
            found = msgspec.convert(raw, _Tokenized)
        except ValueError:
            return None
        others = {k: v for k, v in (raw or {}).items() if k not in _Tokenized.__struct_fields__}
        return Tokens(found.count, found.tokens, Extras(others))

    def prompt_fields(self, request: Request) -> dict[str, Any]:
        """A request's body, less what is only about its reply."""
        return {k: v for k, v in self.body(request).items() if k not in _NOT_OF_A_PROMPT}

    async def ask(self, route: str, body: dict[str, Any], expected: type[T]) -> T | None:
        """Calls a route of the engine's own, and returns None if it has no such answer."""
        reply = BufferedReply()
        await self.endpoint.post(self.root_path + route, msgspec.json.encode(body), reply)
        if reply.status == 400:
            raise http_failure(reply.status, {}, bytes(reply.content))
        try:
            return (
                msgspec.json.decode(reply.content, type=expected) if reply.status == 200 else None
            )
        except ValueError:
            return None

    def gateway_fields(self, request: Request) -> dict[str, Any]:
        """The request's priority and cache salt, as far as the engine takes them."""
        return {}
