"""Microsoft Entra tokens for Azure, from azure-identity."""

from azure.identity import DefaultAzureCredential

from laneway_backends.wire.credentials import FETCH_TIMEOUT_S, Credentials, Grant


class EntraCredentials(Credentials):
    vendor = "Entra"
    advice = "check AZURE_TENANT_ID, AZURE_CLIENT_ID and its secret, or the managed identity"
    loggers = ("azure.identity", "azure.core", "msal")

    def __init__(self, scope: str) -> None:
        super().__init__()
        self._scope = scope

    def fetch(self, was_refused: bool) -> Grant:
        """Starts from nothing each time, since the library's cache cannot be told of a refusal."""
        with DefaultAzureCredential(
            connection_timeout=FETCH_TIMEOUT_S,
            read_timeout=FETCH_TIMEOUT_S,
            disable_instance_discovery=True,  # AZURE_AUTHORITY_HOST is the operator's own word.
        ) as source:
            token = source.get_token(self._scope)
        headers = {"authorization": f"Bearer {token.token}"}
        return Grant(lambda *_: headers, token.expires_on, [token.token])
