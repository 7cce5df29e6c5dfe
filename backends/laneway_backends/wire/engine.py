"""What the servers that an operator runs have in common: a health check and load metrics."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import msgspec

from laneway.adapter import BackendError, BackendSettings, InvalidRequest, Message, Request, Status
from laneway_backends.wire.compatible import CompatibleAdapter
from laneway_backends.wire.endpoint import BufferedReply
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.load import LoadMetrics, read_load

T = TypeVar("T")

_RENAMED = {"reasoning": "reasoning_content"}
_PROMPT_FIELDS = frozenset(
    {"model", "messages", "tools", "chat_template_kwargs"}
    | {"continue_final_message", "add_generation_prompt"}
)


class _Count(msgspec.Struct):
    count: int


def can_continue(model: str) -> bool:
    """An engine closes gpt-oss's last message whatever it is asked, and so answers afresh."""
    return "gpt-oss" not in model.lower()


def with_reasoning_content(messages: Sequence[Message]) -> list[Message]:
    """Renames earlier reasoning, for an engine that reads it only as `reasoning_content`."""
    return [{_RENAMED.get(key, key): value for key, value in m.items()} for m in messages]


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

    @property
    def root_path(self) -> str:
        return self.base_path.removesuffix("/v1")

    async def probe(self) -> Status:
        """Reads health, models and load. The model list alone answers even for a dead engine."""
        health = await self.endpoint.get(self.root_path + self.health_path)
        if health.status >= 500:
            raise BackendError(f"its health check answered with status {health.status}")
        models = (await super().probe()).models
        metrics = await self.endpoint.get(f"{self.root_path}/metrics")
        return Status(models=models, load=read_load(bytes(metrics.content), self.load_metrics))

    def body(self, request: Request) -> dict[str, Any]:
        return super().body(request) | self.gateway_fields(request)

    def embedding_body(self, request: Request) -> dict[str, Any]:
        return super().embedding_body(request) | self.gateway_fields(request)

    async def count_tokens(self, request: Request) -> int | None:
        counted = await self.ask("/tokenize", self.prompt_fields(request), _Count)
        return counted.count if counted else None

    def prompt_fields(self, request: Request) -> dict[str, Any]:
        """The part of a chat's body that decides its prompt."""
        return {name: value for name, value in self.body(request).items() if name in _PROMPT_FIELDS}

    async def ask(self, route: str, body: dict[str, Any], expected: type[T]) -> T | None:
        """Posts to a route of the engine's own. None if it does not answer as expected."""
        reply = BufferedReply()
        await self.endpoint.post(self.root_path + route, msgspec.json.encode(body), reply)
        try:
            return msgspec.json.decode(reply.content, type=expected)
        except ValueError:
            return None

    def gateway_fields(self, request: Request) -> dict[str, Any]:
        """The request's priority and cache salt, as far as the engine takes them."""
        return {}
