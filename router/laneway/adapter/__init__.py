"""The public interface for writing a backend adapter.

Register a subclass of `Adapter` under the entry-point group `laneway.adapters`. There is an example
in docs/adapters.md.
"""

from laneway.adapter.interface import Adapter, Capabilities, HandOver, Receiver, Status
from laneway.core.audio import Audio
from laneway.core.errors import (
    BackendError,
    BadReply,
    ContextTooLong,
    GatewayError,
    InvalidRequest,
    NoRoute,
    Overloaded,
    SetupError,
    Unreachable,
)
from laneway.core.events import (
    CacheEvent,
    Delta,
    Embeddings,
    Finish,
    Load,
    PromptTokens,
    Ranking,
    RateLimit,
    Sound,
    TokenLogprob,
    Tokens,
    ToolCall,
    Usage,
)
from laneway.core.extras import Extras, join_extras
from laneway.core.files import read_secret_file
from laneway.core.hosts import is_loopback, is_private
from laneway.core.request import ClaudeHints, Message, Operation, Request, message_text
from laneway.core.section import File, Section, Tags, split_url, url_for_key
from laneway.core.settings import BackendSettings, TransferProtocol, is_metered

__all__ = [
    "Adapter",
    "Audio",
    "BackendError",
    "BackendSettings",
    "BadReply",
    "CacheEvent",
    "Capabilities",
    "ClaudeHints",
    "ContextTooLong",
    "Delta",
    "Embeddings",
    "Extras",
    "File",
    "Finish",
    "GatewayError",
    "HandOver",
    "InvalidRequest",
    "Load",
    "Message",
    "NoRoute",
    "Operation",
    "Overloaded",
    "PromptTokens",
    "Ranking",
    "RateLimit",
    "Receiver",
    "Request",
    "Section",
    "SetupError",
    "Sound",
    "Status",
    "Tags",
    "TokenLogprob",
    "Tokens",
    "ToolCall",
    "TransferProtocol",
    "Unreachable",
    "Usage",
    "is_loopback",
    "is_metered",
    "is_private",
    "join_extras",
    "message_text",
    "read_secret_file",
    "split_url",
    "url_for_key",
]
