"""Amazon Bedrock: Claude by the Messages API, and other models by OpenAI's."""

import os
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator

from laneway.adapter import NoRoute, Overloaded, SetupError
from laneway_backends.cloud import CloudAdapter, named_like
from laneway_backends.wire.credentials import needing_extra
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.hosted import ProviderSettings
from laneway_backends.wire.urls import CloudUrl

_BEARER_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"
_check_region = named_like(r"[a-z]{2,8}(-[a-z0-9]+)+-\d+", "us-east-1")


class BedrockSettings(ProviderSettings):
    #: Left out, it is AWS_REGION or AWS_DEFAULT_REGION.
    region: Annotated[str, AfterValidator(_check_region)] | None = None
    url: CloudUrl | None = None

    def api_key(self) -> str:
        """Returns a Bedrock API key, if there is one. Otherwise calls are signed."""
        is_in_usual_place = not self.api_key_env and os.environ.get(_BEARER_VARIABLE, "").strip()
        if is_in_usual_place:
            return self.model_copy(update={"api_key_env": _BEARER_VARIABLE}).api_key()
        return super().api_key()


class BedrockAdapter(CloudAdapter):
    Settings = BedrockSettings
    status_overrides = (
        StatusOverride(400, NoRoute, r"model identifier is invalid|on-demand throughput"),
        StatusOverride(400, NoRoute, r"supported on this route"),
        StatusOverride(503, Overloaded, r"Too many|unable to process"),
    )
    honours = frozenset({"frequency_penalty", "presence_penalty"})
    only_on = {"images": r"gpt-5|gemma-[34]|-vl|llama4|pixtral|nova"}

    def __init__(self, settings: BedrockSettings) -> None:
        region, credentials = settings.region or _usual_region(settings.name), None
        url = urlsplit(settings.url or f"https://bedrock-runtime.{region}.amazonaws.com/openai/v1")
        host = url.hostname or ""
        service = "bedrock-mantle" if "bedrock-mantle" in host else "bedrock"
        if not settings.api_key():
            with needing_extra("bedrock", settings.name):
                from laneway_backends.credentials.aws import AwsCredentials
            credentials = AwsCredentials(service, region)
        # AWS has the two APIs side by side. Any other server has both under the `url` as it is.
        openai = self._anthropic_path = url.path
        root, names_an_api = re.subn(r"/(openai|anthropic)/v1$", "", url.path)
        if names_an_api or host.endswith((".amazonaws.com", ".api.aws")):
            root = root.removesuffix("/v1")
            self._anthropic_path = f"{root}/anthropic/v1"
            if names_an_api or service == "bedrock":
                openai = f"{root}/openai/v1"
        super().__init__(settings, url._replace(path=openai).geturl(), credentials)
        self.probe_path, self.place = f"{openai}/models", f"the region {region}"

    def messages_path(self, model: str) -> str:
        return f"{self._anthropic_path}/messages"


def _usual_region(backend: str) -> str:
    try:
        return _check_region(os.environ.get("AWS_REGION") or os.environ["AWS_DEFAULT_REGION"])
    except (KeyError, ValueError):
        raise SetupError(f"backend {backend}: give it a `region`, such as us-east-1") from None
