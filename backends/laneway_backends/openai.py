"""Any server that speaks the OpenAI API. It is sent every parameter, and may refuse some."""

from ipaddress import ip_address
from typing import Literal
from urllib.parse import urlsplit

from laneway.adapter import BackendSettings
from laneway_backends.wire.compatible import BaseUrl, CompatibleAdapter
from laneway_backends.wire.rate_limits import MINUTE_S, LimitHeader

_PRIVATE_DOMAINS = (".local", ".internal", ".svc", ".lan", ".localhost")


class OpenAISettings(BackendSettings):
    url: BaseUrl
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"

    def is_hosted(self) -> bool:
        """Counts a server as hosted in doubt, so that `require: [owned]` errs on the safe side."""
        host = urlsplit(self.url).hostname or ""
        try:
            private = ip_address(host).is_private
        except ValueError:
            private = "." not in host or host.endswith(_PRIVATE_DOMAINS)
        return self.price.metered or not private


class OpenAIAdapter(CompatibleAdapter):
    Settings = OpenAISettings
    limit_headers = (
        LimitHeader("tokens", "tokens", MINUTE_S),
        LimitHeader("requests", "requests", MINUTE_S),
    )
    harmless_statuses = (404, 405, 429)  # Not every server has a model list.

    def __init__(self, settings: OpenAISettings) -> None:
        super().__init__(settings, settings.url)
        self.max_tokens_field = settings.max_tokens_field
