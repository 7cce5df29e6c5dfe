"""The Gemini API, by its OpenAI-compatible routes."""

from laneway.adapter import Capabilities, Overloaded, Status
from laneway_backends.wire.failures import BadCredentials, StatusOverride
from laneway_backends.wire.hosted import HostedAdapter, HostedSettings
from laneway_backends.wire.urls import BaseUrl

_BAD_KEY = StatusOverride(400, BadCredentials, r"(?i)valid API key|API key (not valid|expired)")


class GeminiSettings(HostedSettings):
    url: BaseUrl = "https://generativelanguage.googleapis.com/v1beta/openai"
    api_key_env: str | None = "GEMINI_API_KEY"


class GeminiAdapter(HostedAdapter):
    Settings = GeminiSettings
    max_tokens_field = "max_tokens"
    probe_overrides = (_BAD_KEY,)
    status_overrides = (_BAD_KEY, StatusOverride(503, Overloaded, "overloaded|high demand"))
    message_keys = HostedAdapter.message_keys - {"reasoning"}
    # Google's own options, such as `thinking_config`, go in the parameter `extra_body`.
    honours = frozenset({"images", "audio", "extra_body"})
    not_on = {"parallel_tool_calls": "", "seed": ""}

    def capabilities(self, model: str) -> Capabilities:
        if "embedding" in model:
            return Capabilities(only=frozenset({"embeddings", "dimensions"}))
        return super().capabilities(model)

    async def probe(self) -> Status:
        """It lists each model as `models/NAME`, and takes the name in either form."""
        status = await super().probe()
        bare = {name.removeprefix("models/"): size for name, size in status.models.items()}
        prefixed = {name: status.models[name] for name in self.model_names if name in status.models}
        return Status(models=bare | prefixed, warning=status.warning)
