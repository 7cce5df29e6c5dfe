"""Maps the paths that other gateways and Azure OpenAI serve to this server's own."""

import re
from urllib.parse import unquote

from laneway.protocols.body import MODEL_IN_PATH
from laneway.servers.http.exchange import Exchange

#: Each of these may stand before a route's name.
PREFIXES = ("/v1", "", "/openai", "/openai/v1", "/anthropic/v1")

_ALIAS = re.compile(
    rf"(?:{'|'.join(PREFIXES)}|/openai/deployments/(?P<model>.+?))"
    r"(?P<route>/(?:chat/completions|completions|embeddings|rerank|responses|messages|models"
    r"|files|batches|audio)(?:/.*)?)"
)


def follow_alias(exchange: Exchange) -> None:
    """Rewrites a request's path. The name of an Azure deployment is taken for its model."""
    if match := _ALIAS.fullmatch(exchange.path):
        exchange.path = f"/v1{match['route']}"
        if model := match["model"]:
            exchange.headers[MODEL_IN_PATH] = unquote(model)
