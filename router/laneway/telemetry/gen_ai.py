"""An attempt's attributes under OpenTelemetry's GenAI conventions. None holds a prompt or reply."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from laneway.core.attempt import AttemptOutcome, AttemptResult
from laneway.core.errors import shorten
from laneway.core.request import Operation, Request
from laneway.core.settings import BackendSettings
from laneway.scheduling.state.queued import Lease

MAX_CONVERSATION_BYTES = 128

# The conventions' names, where they differ from the operation's or the adapter's own.
_OPERATIONS = {
    "completion": "text_completion",
    "generate": "text_completion",
    "embedding": "embeddings",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
}
_AZURE_DOMAINS = ".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"
_DOUBLES = "temperature", "top_p", "frequency_penalty", "presence_penalty"
_INTEGERS = "top_k", "seed"
_OUTPUT_TYPES = {"text": "text", "json_object": "json", "json_schema": "json"}
# Any other is the caller's own text.
_REASONING_LEVELS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


class Sent(NamedTuple):
    """What an attempt asks of its backend."""

    operation: Operation
    #: The backend's own name for it.
    model: str

    @property
    def operation_name(self) -> str:
        return _OPERATIONS.get(self.operation, self.operation.value)


def request_attributes(lease: Lease, sent: Sent, request: Request, session: str) -> dict[str, Any]:
    given, choices = request.parameters, request.choice_count
    level = given.get("reasoning_effort")
    integers = {name: given.get(name) for name in _INTEGERS} | {"max_tokens": request.max_tokens}
    attributes = {
        "gen_ai.operation.name": sent.operation_name,
        "gen_ai.request.model": sent.model,
        "gen_ai.request.stream": lease.queued.streaming or None,
        "gen_ai.request.choice.count": choices if choices != 1 else None,
        "gen_ai.request.reasoning.level": level if level in _REASONING_LEVELS else None,
        "gen_ai.output.type": _OUTPUT_TYPES.get(given.get("response_format", {}).get("type")),
        "gen_ai.conversation.id": shorten(session, MAX_CONVERSATION_BYTES) or None,
        **{f"gen_ai.request.{name}": float(given[name]) for name in _DOUBLES if name in given},
        # OTLP has no larger integers.
        **{
            f"gen_ai.request.{k}": n
            for k, n in integers.items()
            if n is not None and abs(n) < 2**63
        },
        **_server(lease.deployment.backend.settings),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def response_attributes(lease: Lease, result: AttemptResult, sent: Sent) -> dict[str, Any]:
    """Describes how an attempt ended. Only one that finished has tokens, so that they add up."""
    attributes: dict[str, Any] = {}
    has_reply = not sent.operation.has_no_reply_tokens
    if result.error:
        attributes["error.type"] = result.error.code
    if lease.queued.streaming and lease.arrivals and has_reply:
        attributes["gen_ai.response.time_to_first_chunk"] = lease.arrivals[0] - lease.started_at
    if has_reply:
        reasons = lease.finish_reasons or ["error"] * lease.queued.choice_count
        attributes["gen_ai.response.finish_reasons"] = reasons
    if result.outcome is AttemptOutcome.FINISHED:
        usage = result.usage
        parts = {
            "cache_read.input_tokens": usage.cached_tokens,
            "cache_write.input_tokens": usage.cache_write_tokens,
            "reasoning.output_tokens": usage.reasoning_tokens,
        }
        attributes["gen_ai.response.model"] = sent.model
        attributes["gen_ai.usage.input_tokens"] = usage.prompt_tokens
        if has_reply:
            attributes["gen_ai.usage.output_tokens"] = usage.completion_tokens
        attributes |= {f"gen_ai.usage.{name}": tokens for name, tokens in parts.items() if tokens}
    return attributes


def _server(settings: BackendSettings) -> dict[str, Any]:
    url = urlsplit(getattr(settings, "url", None) or "")
    is_azure = settings.adapter == "openai" and (url.hostname or "").endswith(_AZURE_DOMAINS)
    adapter = "azure" if is_azure else settings.adapter
    return {
        "gen_ai.provider.name": _PROVIDERS.get(adapter, adapter),
        "server.address": settings.address() or url.hostname,
        "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
    }
