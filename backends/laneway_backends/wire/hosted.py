"""What providers have in common. They reject what they do not know, so each lists what it takes."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from laneway.adapter import BackendSettings, Capabilities, Request
from laneway_backends.wire.compatible import BaseUrl, CompatibleAdapter

_EVERYWHERE = frozenset(
    {"temperature", "top_p", "seed", "stop", "response_format", "json_schema"}
    | {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort"}
)
# Providers refuse earlier reasoning for other models.
_READS_REASONING = re.compile(r"gpt-oss|glm|qwen-?3|deepseek|minimax", re.IGNORECASE)


class HostedSettings(BackendSettings):
    url: BaseUrl

    def is_hosted(self) -> bool:
        return True


class HostedAdapter(CompatibleAdapter):
    max_tokens_field = "max_completion_tokens"
    message_keys = frozenset({"role", "content", "tool_calls", "tool_call_id", "reasoning"})
    #: The features that it honours besides those that every provider does.
    honours: ClassVar[frozenset[str]] = frozenset()
    #: Features that only some models have, and that some lack, each with a pattern of their names.
    only_on: ClassVar[Mapping[str, str]] = {}
    not_on: ClassVar[Mapping[str, str]] = {}

    def __init__(self, settings: HostedSettings) -> None:
        super().__init__(settings, settings.url)

    def capabilities(self, model: str) -> Capabilities:
        gained, lost = _matching(self.only_on, model), _matching(self.not_on, model)
        features = (_EVERYWHERE | self.honours | gained) - lost
        return Capabilities(only=features - {"continue"}, continues="continue" in features)

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if not _READS_REASONING.search(request.model):
            for message in body.get("messages", ()):
                message.pop("reasoning", None)
        return body


def _matching(patterns: Mapping[str, str], model: str) -> set[str]:
    return {feature for feature, names in patterns.items() if re.search(names, model.lower())}
