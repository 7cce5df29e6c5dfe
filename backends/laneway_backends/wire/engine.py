"""What self-hosted engines have in common: a health check, ranks, load and KV events."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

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
    Unreachable,
    is_loopback,
)
from laneway_backends.wire.compatible import CompatibleAdapter
from laneway_backends.wire.endpoint import BufferedReply
from laneway_backends.wire.failures import StatusOverride, http_failure
from laneway_backends.wire.load import LoadMetrics, read_loads
from laneway_backends.wire.quirks import unstreamed
from laneway_backends.wire.subscriptions import Listener, Subscriptions

T = TypeVar("T")

# These are within the 5 s of a health check. A scrape that gave up may still be costing the engine.
METRICS_TIMEOUT_S, PAGE_TIMEOUT_S, SCRAPE_AGAIN_S = 2.0, 1.0, 10.0
# What an engine says of its layout changes only when it restarts, which a failed probe often shows.
ASK_AGAIN_S = 60.0
#: With these a caller could aim an engine at another host, or have it load other weights.
UNSAFE_PARAMETERS = frozenset(
    {"kv_transfer_params", "ec_transfer_params", "vllm_xargs", "extra_args"}
    | {"bootstrap_host", "lora_path"}
)

#: The features that prevent disaggregation: no reply, several replies, or a reply that describes
#: the prompt. A rollout is never split either, since two engines may have different weights.
NEVER_SPLIT = frozenset(
    {"embeddings", "rerank", "n", "best_of", "prompt_list", "use_beam_search"}
    | {"echo", "prompt_logprobs", "prompt_logprob_token_ids", "generate", "return_token_ids"}
    | {"transcription", "translation", "speech"}
)

_NOT_OF_A_PROMPT = frozenset(
    {"stream", "stream_options", "cache_salt", "priority", "max_tokens", "echo", "cache_prompt"}
    | {"routed_dp_rank", "session_id"}
)


class _Tokenized(msgspec.Struct):
    count: int
    tokens: list[int] = []


class Layout(NamedTuple):
    """What an engine says of its data-parallel ranks."""

    #: How many there are, if its metrics may not show them all.
    ranks: int = 0
    #: For each, the ZeroMQ addresses of its KV events and of their replay. Either may be empty.
    event_sources: Sequence[tuple[str, str]] = ()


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
        # It has restarted with fewer ranks.
        StatusOverride(400, Unreachable, r"^(data_parallel|routed_dp)_rank.\d+ (is )?out of range"),
    )
    #: The route that `read_layout` reads, if it has one.
    layout_route: ClassVar[str] = ""

    def __init__(self, settings: BackendSettings, url: str) -> None:
        super().__init__(settings, url)
        # Events hold prompts' tokens in clear, so they may not go where requests would not.
        host = self.endpoint.plain_host
        self.subscriptions = Subscriptions(settings.name, host, is_loopback(host))
        self._layout = Layout()
        self._scrape_at = self._layout_at = 0.0

    @property
    def root_path(self) -> str:
        return self.base_path.removesuffix("/v1")

    async def probe(self) -> Status:
        """Reads health, models and load. The model list alone answers even for a dead engine."""
        try:
            health = await self.endpoint.get(self.root_path + self.health_path)
            if health.status >= 500:
                raise BackendError(f"its health check answered with status {health.status}")
            listed = await super().probe()
        except BaseException:
            self._layout_at = 0.0
            raise
        by_rank, _ = await asyncio.gather(self._scrape(), self._ask_layout())
        loads, warning = list(by_rank.values()), listed.warning
        if count := self._layout.ranks:
            loads = [by_rank.get(rank, Load(0, 0)) for rank in range(count)]
        if health.status != 200:
            warning = f"{self.health_path} answered with status {health.status}"
        if len(loads) > 1:
            return Status(models=listed.models, ranks=loads, warning=warning)
        return Status(models=listed.models, load=next(iter(loads), None), warning=warning)

    def follow_cache(self, listener: Listener) -> None:
        self.subscriptions.listener = listener

    async def close(self) -> None:
        await super().close()
        await self.subscriptions.close()

    def read_layout(self, page: bytearray) -> Layout:
        """Reads the answer at `layout_route`, or raises `ValueError`."""
        raise NotImplementedError

    async def optional_page(self, route: str, timeout_s: float) -> BufferedReply | None:
        """Gets a page that an engine can serve without. Returns None if it is slow or breaks."""
        with contextlib.suppress(TimeoutError, BackendError):
            async with asyncio.timeout(timeout_s):
                return await self.endpoint.get(self.root_path + route)
        return None

    async def _scrape(self) -> dict[int, Load]:
        if time.monotonic() < self._scrape_at:
            return {}
        if metrics := await self.optional_page("/metrics", METRICS_TIMEOUT_S):
            if metrics.status == 200:
                self.probed_page("/metrics", metrics.content)
            return read_loads(bytes(metrics.content), self.load_metrics)
        self._scrape_at = time.monotonic() + SCRAPE_AGAIN_S
        return {}

    async def _ask_layout(self) -> None:
        if not self.layout_route or time.monotonic() < self._layout_at:
            return
        page = await self.optional_page(self.layout_route, METRICS_TIMEOUT_S)
        if not page or page.status >= 500:
            self._layout_at = time.monotonic() + SCRAPE_AGAIN_S
            return
        self._layout, self._layout_at = Layout(), time.monotonic() + ASK_AGAIN_S
        with contextlib.suppress(ValueError, RecursionError):
            self._layout = self.read_layout(page.content) if page.status == 200 else Layout()
        self.subscriptions.follow(self._layout.event_sources)

    def body(self, request: Request) -> dict[str, Any]:
        return {**super().body(request), **self.gateway_fields(request), **(request.transfer or {})}

    def embedding_body(self, request: Request) -> dict[str, Any]:
        return super().embedding_body(request) | self.gateway_fields(request)

    def rerank_body(self, request: Request) -> dict[str, Any]:
        return super().rerank_body(request) | self.gateway_fields(request)

    async def post_prefill(self, request: Request, body: dict[str, Any]) -> bytearray:
        """Sends the prefill of a split, never as a stream, and returns the reply."""
        send = partial(self._post_whole, self.route_of(request), request, None)
        return await self._adapting(request, unstreamed(body), send)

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
            self.hide_secrets(error := http_failure(reply.status, {}, bytes(reply.content)))
            raise error
        try:
            return (
                msgspec.json.decode(reply.content, type=expected) if reply.status == 200 else None
            )
        except ValueError:
            return None

    def gateway_fields(self, request: Request) -> dict[str, Any]:
        """The request's priority and cache salt, as far as the engine takes them."""
        return {}
