"""Google Cloud's Vertex AI: Claude by the Messages API, and other models by OpenAI's."""

from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator

from laneway.adapter import File, NoRoute, Request
from laneway_backends.cloud import CloudAdapter, named_like
from laneway_backends.wire.credentials import needing_extra
from laneway_backends.wire.failures import StatusOverride
from laneway_backends.wire.hosted import HostedAdapter, ProviderSettings
from laneway_backends.wire.urls import CloudUrl

_HOSTS = {
    "global": "aiplatform.googleapis.com",
    "us": "aiplatform.us.rep.googleapis.com",
    "eu": "aiplatform.eu.rep.googleapis.com",
}


class VertexSettings(ProviderSettings):
    project: Annotated[str, AfterValidator(named_like(r"[a-z0-9][a-z0-9_.:-]*", "my-project"))]
    location: Annotated[
        str, AfterValidator(named_like(r"global|us|eu|[a-z]+-[a-z]+\d+", "us-east5 or global"))
    ]
    #: Left out, Google's application default credentials are used.
    credentials_file: File | None = None
    url: CloudUrl | None = None

    def key_files(self) -> list[Path]:
        return [*super().key_files(), *filter(None, [self.credentials_file])]


class VertexAdapter(CloudAdapter):
    Settings = VertexSettings
    max_tokens_field = "max_tokens"
    status_overrides = (
        StatusOverride(400, NoRoute, r"not servable in region|not allowed to use Publisher Model"),
    )
    message_keys = HostedAdapter.message_keys - {"name"}
    honours = frozenset({"frequency_penalty", "presence_penalty", "extra_body"})
    only_on = {"images": "gemini|llama-4|vision", "audio": "gemini"}
    not_on = {"parallel_tool_calls": "gemini", "reasoning_effort": "llama"}

    def __init__(self, settings: VertexSettings) -> None:
        location, credentials = settings.location, None
        host = _HOSTS.get(location, f"{location}-aiplatform.googleapis.com")
        url = f"{settings.url or f'https://{host}/v1'}/projects/{settings.project}"
        if not (settings.api_key_env or settings.api_key_file):
            with needing_extra("vertex", settings.name):
                from laneway_backends.credentials.google import GoogleCredentials
            credentials = GoogleCredentials(settings.credentials_file)
        super().__init__(settings, f"{url}/locations/{location}/endpoints/openapi", credentials)
        self.probe_path = self._location_path = f"{urlsplit(url).path}/locations/{location}"
        self.place = f"the project {settings.project} and the location {location}"

    def messages_path(self, model: str) -> str:
        name = quote(model.removeprefix("anthropic/"), safe="@")
        return f"{self._location_path}/publishers/anthropic/models/{name}:streamRawPredict"

    def body(self, request: Request) -> dict[str, Any]:
        """A model is named with its publisher, which may be left out for Gemini."""
        body = super().body(request)
        if request.model.startswith("gemini"):
            body["model"] = f"google/{request.model}"
        return body

    def messages_body(self, request: Request, keeps_thinking: bool = True) -> dict[str, Any]:
        body = super().messages_body(request, keeps_thinking)
        del body["model"]
        return body | {"anthropic_version": "vertex-2023-10-16"}
