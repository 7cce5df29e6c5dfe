"""What the `openai` and `anthropic` adapters need in order to reach Azure with no key."""

from typing import Self

from pydantic import model_validator

from laneway.adapter import BackendSettings
from laneway_backends.wire.credentials import Credentials, needing_extra

OPENAI_SCOPE = "https://cognitiveservices.azure.com/.default"
FOUNDRY_SCOPE = "https://ai.azure.com/.default"


class AzureSettings(BackendSettings):
    #: Whether it is sent Microsoft Entra tokens in place of a key.
    entra: bool = False

    @model_validator(mode="after")
    def _has_one_credential(self) -> Self:
        if self.entra and (self.api_key_env or self.api_key_file):
            raise ValueError("give `entra` or a key, and not both")
        return self

    def credentials(self, scope: str) -> Credentials | None:
        if not self.entra:
            return None
        with needing_extra("azure", self.name):
            from laneway_backends.credentials.entra import EntraCredentials
        return EntraCredentials(scope)
