"""What a backend implements. Register a subclass of `Adapter` under the entry-point group
`laneway.adapters`; docs/adapters.md has an example."""

from laneway.adapter.interface import Adapter, Capabilities, Receiver, Status
from laneway.core.errors import (
    BackendError,
    BadReply,
    ContextTooLong,
    InvalidRequest,
    Overloaded,
    SetupError,
    Unreachable,
)
from laneway.core.events import (
    Delta,
    Embeddings,
    Finish,
    Load,
    Ranking,
    RateLimit,
    TokenLogprob,
    Tokens,
    ToolCall,
    Usage,
)
from laneway.core.extras import Extras, join_extras
from laneway.core.request import Message, Operation, Request, message_text
from laneway.core.section import Section, split_url
from laneway.core.settings import BackendSettings

__all__ = [
    "Adapter",
    "BackendError",
    "BackendSettings",
    "BadReply",
    "Capabilities",
    "ContextTooLong",
    "Delta",
    "Embeddings",
    "Extras",
    "Finish",
    "InvalidRequest",
    "Load",
    "Message",
    "Operation",
    "Overloaded",
    "Ranking",
    "RateLimit",
    "Receiver",
    "Request",
    "Section",
    "SetupError",
    "Status",
    "TokenLogprob",
    "Tokens",
    "ToolCall",
    "Unreachable",
    "Usage",
    "join_extras",
    "message_text",
    "split_url",
]
