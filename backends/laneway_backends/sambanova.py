"""SambaNova's hosted RDUs."""

from collections.abc import Sequence
from typing import Any

from laneway.adapter import Capabilities, Message, Overloaded, Request
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.hosted import HostedAdapter, HostedSettings
from laneway_backends.wire.rate_limits import DAY_S, MINUTE_S, LimitHeader
from laneway_backends.wire.urls import BaseUrl


class SambaNovaSettings(HostedSettings):
    hardware: str = "lpu"
    url: BaseUrl = "https://api.sambanova.ai/v1"
    api_key_env: str | None = "SAMBANOVA_API_KEY"


class SambaNovaAdapter(HostedAdapter):
    Settings = SambaNovaSettings
    limit_headers = (
        LimitHeader("requests", "requests", MINUTE_S),
        LimitHeader("requests-day", "requests", DAY_S),
    )
    status_overrides = (StatusOverride(504, Overloaded),)  # Its queue is full.
    message_keys = HostedAdapter.message_keys - {"name"}
    # It accepts the presence and frequency penalties, and ignores them. Its SDK gives log
    # probabilities a shape that is not OpenAI's.
    honours = frozenset({"prompt", "top_k", "logit_bias", "do_sample", "chat_template_kwargs"})
    only_on = {"images": "vision|llama-4|gemma-3"}
    not_on = {"reasoning_effort": "llama"}

    def capabilities(self, model: str) -> Capabilities:
        if model.lower().startswith("e5-"):
            return Capabilities(only=frozenset({"embeddings"}))
        return super().capabilities(model)

    def body(self, request: Request) -> dict[str, Any]:
        return {k: v for k, v in super().body(request).items() if k != "top_k" or v > 0}

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Adapts messages: it needs `content` beside tool calls."""
        return [{"content": None} | message for message in super().history(messages)]
