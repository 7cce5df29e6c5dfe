"""The deltas, usage and results that a request produces."""

import struct
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from laneway.core.extras import Extras, Fields


class ToolCall(Struct, gc=False):
    """A call that the model made, or in a stream a piece of one."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""
    #: The call's other fields. They include `type` only if the call is not to a function.
    extras: Fields | None = None


class TokenLogprob(Struct, gc=False):
    token: str
    logprob: float | None = None
    bytes: Sequence[int] | None = None
    top_logprobs: Sequence["TokenLogprob"] = ()


class Sound(Struct, gc=False):
    """The next bytes of a spoken reply. Together they make one file of this media type."""

    data: bytes
    media_type: str


class Delta(Struct, gc=False):
    """Output for one choice. At least one of its parts is not empty."""

    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    logprobs: Sequence[TokenLogprob] = ()
    index: int = 0
    extras: Extras | None = None
    sound: Sound | None = None


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    #: The prompt tokens that a provider wrote to its cache, and those of them kept for an hour.
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    #: Set by the gateway in a `Reply`: what all of the request's attempts cost.
    dollars: float = 0.0
    #: The length of the recording that was transcribed.
    audio_seconds: float = 0.0


class Finish(Struct, frozen=True):
    """How a reply ended: a finish reason per choice, and the usage if the backend reported it."""

    #: Each is `stop`, `length`, `tool_calls` or `content_filter`, or for a rollout, `abort`.
    reasons: Sequence[str]
    usage: Usage | None = None
    #: Per choice, the unknown fields that came after its last output. The list may be empty.
    extras: Sequence[Extras | None] = ()


class Embeddings(Struct, frozen=True):
    """A vector for each input, in order, as little-endian 32-bit floats.

    If the request has the parameter `encoding_format`, they are packed as its `embed_dtype` and
    `endianness` say.
    """

    vectors: Sequence[bytes]
    usage: Usage | None = None
    extras: Extras | None = None


class Ranking(Struct, frozen=True):
    """A score for each document, in order. Higher is more relevant."""

    scores: Sequence[float]
    usage: Usage | None = None
    extras: Extras | None = None


#: What an adapter returns for a request to generate, embed or rerank.
Output = Finish | Embeddings | Ranking


class Tokens(Struct, frozen=True):
    """A prompt as its engine tokenizes it."""

    count: int
    ids: Sequence[int] = ()
    extras: Extras | None = None


def vector_floats(vector: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(vector) // 4}f", vector)


class RateLimit(Struct, frozen=True):
    """A provider's rate limit of `limit` in each `window_s`, as it stood after a request."""

    unit: Literal["tokens", "requests"]
    window_s: float
    limit: float
    remaining: float


class PromptTokens(Struct, frozen=True):
    """Counters of the prompt tokens that an engine has received, and of its hits in each cache."""

    total: int
    device: int
    host: int


class Load(Struct, frozen=True):
    """An engine's own count of its requests, from all of its clients."""

    running: int
    waiting: int
    #: The share of its KV cache in use, from 0 to 1.
    kv_usage: float | None = None
    #: How many tokens the KV cache holds.
    kv_tokens: int | None = None
    #: How many tokens its cache in host memory holds. Infinite if that cache has an unknown size.
    host_tokens: float = 0
    prompt_tokens: PromptTokens | None = None


class CacheEvent(Struct, gc=False):
    """A change in an engine's prefix cache. `hashes` are the engine's own hashes of the blocks."""

    kind: Literal["stored", "removed", "cleared"]
    hashes: list[int | bytes] = []
    on_host: bool = False
    #: These three are for blocks that were stored on the device.
    block_tokens: int = 0
    begins_prompt: bool = False
    #: The `Request.cache_tag` of the request that stored them, if the engine repeats one.
    tag: int | None = None


class Route(Struct, frozen=True):
    """Where an attempt runs and why, as reported to the caller."""

    backend: str
    hardware: str
    latency_class: str
    reason: str
    #: The public name of the model that answers.
    model: str = ""
    #: The prompt's estimated tokens on this backend, and the model's context length if known.
    prompt_tokens: int = 0
    context_tokens: int | None = None
    #: As in `Reply`, but before this request is charged.
    dollars_left: float | None = None


class Reply(Struct, frozen=True):
    """A finished request. `choices` holds the whole output, unless that was streamed."""

    route: Route
    choices: Sequence[Delta]
    finish: Finish
    ttft_s: float | None
    queue_s: float
    total_s: float
    #: The cost of all the request's attempts.
    cost_dollars: float
    #: For a request to embed.
    vectors: Sequence[bytes] = ()
    #: For a request to rerank.
    scores: Sequence[float] = ()
    #: What is left of the tightest dollar cap on the request's tenant or key, if there is one.
    dollars_left: float | None = None


class Candidate(Struct, frozen=True):
    backend: str
    hardware: str
    reason: str
    #: None if the request may not use the backend.
    predicted_ttft_s: float | None = None
    cost_dollars: float = 0.0
    cached_tokens: int = 0
    #: The delay to all requests if the session left its cached prefix and moved to this backend.
    move_cost_s: float | None = None


class Explanation(Struct, frozen=True):
    """Where a request would be sent now. `backend` is empty if it would wait or be refused."""

    latency_class: str
    class_reason: str
    backend: str
    reason: str
    candidates: Sequence[Candidate]
    model: str
    #: The virtual model that was asked for, if any, and why it would fall back to `model`.
    requested_model: str = ""
    fallbacks: Sequence[str] = ()
