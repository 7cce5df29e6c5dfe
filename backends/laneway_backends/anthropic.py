"""Anthropic's API, or any other server of the Messages API, such as Claude on Azure."""

import re
from typing import Any

from pydantic import model_validator

from laneway.adapter import Status
from laneway_backends.azure import FOUNDRY_SCOPE, AzureSettings
from laneway_backends.claude.adapter import MessagesAdapter
from laneway_backends.wire.hosted import ProviderSettings
from laneway_backends.wire.rate_limits import MINUTE_S, LimitHeader
from laneway_backends.wire.urls import BaseUrl


class AnthropicSettings(AzureSettings, ProviderSettings):
    url: BaseUrl = "https://api.anthropic.com/v1"
    api_key_env: str | None = "ANTHROPIC_API_KEY"

    @model_validator(mode="before")
    @classmethod
    def _has_no_preset_key_with_entra(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and given.get("entra")):
            return given
        if "url" not in given:
            raise ValueError("with `entra`, give the `url` of your Azure resource")
        return {"api_key_env": None} | given


class AnthropicAdapter(MessagesAdapter):
    Settings = AnthropicSettings
    harmless_statuses = (404, 405, 429)  # Azure has no model list.
    models_query = "?limit=1000"
    # Its limits on tokens leave out those read from the cache, which the gateway's counts do not.
    limit_headers = (
        LimitHeader("requests", "requests", MINUTE_S, "anthropic-ratelimit-{suffix}-{part}"),
    )

    def __init__(self, settings: AnthropicSettings) -> None:
        super().__init__(settings, settings.url, settings.credentials(FOUNDRY_SCOPE))

    def key_headers(self, key: str, url: str) -> dict[str, str]:
        return {"x-api-key": key}

    def speaks_messages(self, model: str) -> bool:
        return True

    async def probe(self) -> Status:
        """Adds each model's aliases, which are its name with no date, and are not listed."""
        status = await super().probe()
        aliases = {
            re.sub(r"-\d{8}$", ending, name): context
            for name, context in status.models.items()
            for ending in ("", "-0", "-latest")
        }
        wanted = {name: aliases[name] for name in self.model_names if name in aliases}
        return Status(models={**wanted, **status.models}, warning=status.warning)
