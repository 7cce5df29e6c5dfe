"""Cerebras's hosted wafer-scale engines."""

from typing import Any

from laneway.adapter import Operation, Overloaded, Request
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.hosted import HostedAdapter, HostedSettings
from laneway_backends.wire.rate_limits import DAY_S, HOUR_S, MINUTE_S, LimitHeader
from laneway_backends.wire.tenancy import tenant_id
from laneway_backends.wire.urls import BaseUrl


class CerebrasSettings(HostedSettings):
    hardware: str = "lpu"
    url: BaseUrl = "https://api.cerebras.ai/v1"
    api_key_env: str | None = "CEREBRAS_API_KEY"


class CerebrasAdapter(HostedAdapter):
    Settings = CerebrasSettings
    limit_headers = (
        LimitHeader("tokens-minute", "tokens", MINUTE_S),
        LimitHeader("tokens-hour", "tokens", HOUR_S),
        LimitHeader("tokens-day", "tokens", DAY_S),
        LimitHeader("requests-minute", "requests", MINUTE_S),
        LimitHeader("requests-hour", "requests", HOUR_S),
        LimitHeader("requests-day", "requests", DAY_S),
    )
    status_overrides = (StatusOverride(503, Overloaded, "high traffic|queue|capacity"),)
    honours = frozenset(
        {"prompt", "logprobs", "top_logprobs", "logit_bias", "frequency_penalty"}
        | {"presence_penalty", "min_tokens", "prediction"}
        | {"reasoning_format", "disable_reasoning", "clear_thinking"}
    )
    only_on = {"images": r"gemma-4|qwen-3\.8"}
    not_on = {"reasoning_effort": "llama"}

    def hint_fields(self, request: Request) -> dict[str, Any]:
        key, salt = request.hints.get("prompt_cache_key", ""), request.cache_salt
        is_sent = request.operation is Operation.CHAT and (key or salt)
        return {"prompt_cache_key": tenant_id(salt, key)} if is_sent else {}

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        # Some of its models refuse to stream in JSON mode.
        if body.get("response_format", {}).get("type") == "json_object":
            body["stream"] = False
            body.pop("stream_options", None)
        return body
