"""Groq's hosted LPUs."""

from typing import Any

from laneway.adapter import Audio, Overloaded, Request
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.hosted import HostedAdapter, HostedSettings
from laneway_backends.wire.rate_limits import DAY_S, MINUTE_S, LimitHeader
from laneway_backends.wire.urls import BaseUrl


class GroqSettings(HostedSettings):
    hardware: str = "lpu"
    url: BaseUrl = "https://api.groq.com/openai/v1"
    api_key_env: str | None = "GROQ_API_KEY"


class GroqAdapter(HostedAdapter):
    Settings = GroqSettings
    limit_headers = (
        LimitHeader("tokens", "tokens", MINUTE_S),
        LimitHeader("requests", "requests", DAY_S),
    )
    status_overrides = (StatusOverride(503, Overloaded, "over capacity"),)
    prefills = True
    honours = frozenset(
        {"continue", "disable_tool_validation", "reasoning_format", "include_reasoning"}
        | {"sample_rate"}
    )
    operations = frozenset({"transcription", "translation", "speech"})
    only_on = {"images": r"llama-4|qwen3\.6"}
    not_on = {
        "continue": "gpt-oss",
        "json_schema": "llama-?3|gemma2",
        "reasoning_effort": "llama|gemma|kimi",
    }

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        body.pop("stream_options", None)  # Not among its parameters; it sends usage unasked.
        if "qwen3" in request.model.lower() and "include_reasoning" not in body:
            body.setdefault("reasoning_format", "parsed")  # Or it is in the text, between tags.
        if "response_format" in body:  # Groq documents structured output for whole replies only.
            body["stream"] = False
        return body

    def plain_transcript_fields(self, request: Request, audio: Audio) -> dict[str, str]:
        """Groq streams no transcript, and only its verbose one tells the length that it bills."""
        return {"response_format": "verbose_json"}
