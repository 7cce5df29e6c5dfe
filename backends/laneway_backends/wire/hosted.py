"""The base of the adapters for providers.

Providers reject unknown fields, so each lists its own.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from laneway.adapter import BackendSettings, Capabilities, Message, Request
from laneway_backends.wire.compatible import CompatibleAdapter
from laneway_backends.wire.credentials import Credentials
from laneway_backends.wire.history import with_thought_signatures, without_keys
from laneway_backends.wire.urls import BaseUrl

_EVERYWHERE = frozenset(
    {"temperature", "top_p", "seed", "stop", "response_format", "json_schema"}
    | {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"}
)
# Providers refuse earlier reasoning for other models.
_READS_REASONING = re.compile(r"gpt-oss|glm|qwen-?3|deepseek|minimax", re.IGNORECASE)
_NEEDS_SIGNATURES = re.compile(r"gemini(?!-[12]\.)", re.IGNORECASE)


class ProviderSettings(BackendSettings):
    def is_hosted(self) -> bool:
        return True


class HostedSettings(ProviderSettings):
    url: BaseUrl


class HostedAdapter(CompatibleAdapter):
    max_tokens_field = "max_completion_tokens"
    #: The keys that a message may keep.
    message_keys: ClassVar[frozenset[str]] = frozenset(
        {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "extra_content"}
    )
    #: The features that it honours besides those that every provider does.
    honours: ClassVar[frozenset[str]] = frozenset()
    #: Its `Capabilities.operations`.
    operations: ClassVar[frozenset[str]] = frozenset()
    #: Features that only some models have, and that some lack, each with a pattern of their names.
    only_on: ClassVar[Mapping[str, str]] = {}
    not_on: ClassVar[Mapping[str, str]] = {}

    def __init__(
        self, settings: ProviderSettings, url: str = "", credentials: Credentials | None = None
    ) -> None:
        super().__init__(settings, url or getattr(settings, "url", ""), credentials)

    def capabilities(self, model: str) -> Capabilities:
        gained, lost = _matching(self.only_on, model), _matching(self.not_on, model)
        features = (_EVERYWHERE | self.honours | gained) - lost
        return Capabilities(
            only=features - {"continue"},
            continues="continue" in features,
            operations=self.operations,
        )

    def history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Leaves out what it would reject, such as the fields that another vendor's reply had."""
        keys = self.message_keys
        kept = [{k: v for k, v in m.items() if k in keys and v not in (None, [])} for m in messages]
        for message in kept:
            if isinstance(parts := message.get("content"), list):
                message["content"] = without_keys(parts, {"uuid"})
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [_plain_call(call) for call in calls]
        return kept

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if not _READS_REASONING.search(request.model):
            for message in body.get("messages", ()):
                message.pop("reasoning", None)
        if "messages" in body and _NEEDS_SIGNATURES.search(request.model):
            body["messages"] = with_thought_signatures(body["messages"])
        return body


def _plain_call(call: dict[str, Any]) -> dict[str, Any]:
    plain = {k: v for k, v in call.items() if k in ("id", "type", "function", "extra_content")}
    if isinstance(function := plain.get("function"), dict):
        plain["function"] = {k: v for k, v in function.items() if k in ("name", "arguments")}
    return plain


def _matching(patterns: Mapping[str, str], model: str) -> set[str]:
    return {feature for feature, names in patterns.items() if re.search(names, model.lower())}
