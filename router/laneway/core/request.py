"""A validated request, in the single form that every server produces and every adapter reads."""

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from laneway.core.audio import TOKENS_PER_SECOND, Audio
from laneway.core.errors import InvalidRequest
from laneway.core.media_sizes import SIZED_PARTS, size_of
from laneway.core.parameters import (
    MAX_CHOICES,
    OPERATION_FEATURES,
    check_nesting,
    checked,
    read_parameters,
)
from laneway.core.prompt_media import FEWEST_PART_BYTES, NO_MEDIA, PromptMedia, Span
from laneway.core.tuned import TunedModel

MAX_REQUEST_BYTES = 32 << 20
MAX_MESSAGES = 10_000
MAX_INPUTS = 2048
MAX_VALUES = 2_000_000
#: A body is held decoded, which can double it, and encoded again for its backend.
BODY_COPIES = 3
#: For estimates that are made before a deployment, and so a tokenizer, has been chosen.
BYTES_A_TOKEN = 4
#: Stands for the gateway's only model, on the routes where a request need not name one.
ONLY_MODEL = "\0"
#: The `service_tier` that asks for the fastest backend.
FASTEST_TIER = "ultrafast"

MaxTokens = Annotated[int, Meta(ge=1, lt=2**31)]
Message = dict[str, Any]
Prompt = str | list[str] | list[int] | list[list[int]]

_ROLES = ("system", "developer", "user", "assistant", "tool")
MEDIA_FEATURES = frozenset({"images", "audio", "video", "files"})
#: What a request can need that is not the name of a parameter.
SHAPE_FEATURES = MEDIA_FEATURES | (
    {"json_schema", "more_than_4_stops", "prompt", "prompt_list"}
    | {"embeddings", "token_inputs", *OPERATION_FEATURES}
)
PART_FEATURES = {"image_url": "images", "input_audio": "audio", "video_url": "video"}
#: A prompt's media is sized until it has this many parts, or counts for as much as a body of text.
MAX_SIZED_PARTS = 1000
# The least that a part of an unknown type counts for.
_UNKNOWN_PART_BYTES = 4000
_CACHE_MARKS = ("cache_control", "prompt_cache_breakpoint")
# About what a small value takes as a Python object. Prose has a comma in fewer bytes than this.
_VALUE_BYTES, _BYTES_A_COMMA = 100, 32
_UNBILLED = frozenset(
    {
        "stop",
        "logit_bias",
        "reasoning_effort",
        "tool_choice",
        "sampling_params",
        "features",
        "content_parts",
    }
)
_SPOKEN_KEYS = frozenset({"role", "content"})
# A cache mark moves from turn to turn, and signed thinking repeats the message's reasoning.
_NOT_OTHER_TEXT = _SPOKEN_KEYS | {"cache_control", "thinking_blocks"}
_encode = msgspec.json.Encoder().encode
_ESCAPED_EMOJI = re.compile(rb"\\u[dD]8")
_TokenIds = list[Annotated[int, Meta(ge=0, lt=2**31)]]
_NOT_EMPTY, _INPUTS = Meta(min_length=1), Meta(min_length=1, max_length=MAX_INPUTS)
_TextInputs = Annotated[list[str], _INPUTS]
_TokenInputs = Annotated[list[Annotated[_TokenIds, _NOT_EMPTY]], _INPUTS]


class Operation(StrEnum):
    """What a request asks for. Its route or method decides this, and no parameter can."""

    CHAT = "chat"
    COMPLETION = "completion"
    EMBEDDING = "embedding"
    RERANK = "rerank"
    #: Token ids in and out, as on vLLM's `/inference/v1/generate`.
    GENERATE = "generate"
    #: Speech to text in its own language, speech to English text, and text to speech.
    TRANSCRIPTION = "transcription"
    TRANSLATION = "translation"
    SPEECH = "speech"

    @property
    def has_no_reply_tokens(self) -> bool:
        return self in ("embedding", "rerank")


class _Part(Struct):
    type: str
    text: str = ""
    #: With one, vLLM takes a part for whatever media its other keys name, whatever its `type`.
    uuid: Any = None
    cache_control: Any = None


class _Message(Struct):
    role: str
    content: str | list[_Part] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    cache_control: Any = None


_Messages = list[_Message]


class ClaudeHints(Struct, frozen=True, kw_only=True):
    """The parts of a Messages API request that Claude can use but the chat format cannot hold."""

    #: If the conversation has cache marks, `Request.messages` with them, and with no texts joined.
    messages: Sequence[Message] = ()
    #: The cache mark of each tool that has one, by its name, and that of the whole request.
    tool_marks: Mapping[str, Any] = {}
    cache_control: Any = None
    #: The request's `thinking` and `output_config.effort`, as they were given.
    thinking: Mapping[str, Any] | None = None
    effort: str | None = None


class Request(Struct, frozen=True, kw_only=True):
    """A request for a backend.

    `messages` and `parameters` have the shapes and names of the OpenAI API. Never modify them,
    because a retry sends the same objects to another backend.

    `features` lists what a backend must support to serve the request. It has the name of each
    parameter that affects the answer, and any of these that apply: `prompt`, `prompt_list`,
    `images`, `audio`, `video`, `files`, `json_schema`, `more_than_4_stops`, `continue`,
    `embeddings`, `token_inputs`, `rerank`, `generate`, `transcription`, `translation` and `speech`.
    """

    model: str
    operation: Operation = Operation.CHAT
    messages: Sequence[Message] = ()
    prompt: Prompt | None = None
    max_tokens: int | None = None
    parameters: Mapping[str, Any] = {}
    features: frozenset[str] = frozenset()
    choice_count: int = 1
    cache_salt: str = ""
    #: The priority of the request's latency class. Higher is more urgent.
    priority: int = 0
    #: The start of the reply, which another backend or the caller wrote. Deliver only what follows.
    reply_so_far: str = ""
    #: A W3C trace context to pass on, fit for a header. Empty if there is none.
    traceparent: str = ""
    #: False if the caller wants only the whole reply. Stream from the backend anyway, if possible.
    streaming: bool = True
    #: After the first token, the backend may send this many tokens per chunk, if that saves work.
    stream_interval: int = 1
    #: The data-parallel rank that must serve the request, as an index into `Status.ranks`.
    rank: int | None = None
    #: A hash of the prompt, for the engine to repeat in its KV events. It is 0 for a short prompt.
    cache_tag: int = 0
    #: In a disaggregated request, the fields that the prefill adapter passed to `hand_over`.
    transfer: Mapping[str, Any] | None = None
    #: The caller's `user`, `safety_identifier`, `prompt_cache_key` and `service_tier`, where given.
    #: They change no answer, so an adapter sends them only to a backend that has a use for them.
    hints: Mapping[str, str] = {}
    #: The caller's `metadata`, which a provider keeps with a reply that it is asked to store.
    metadata: Mapping[str, str] = {}
    #: Whether the gateway has several tenants. If so, turn off any prompt cache that takes no salt.
    among_tenants: bool = False
    #: The images, files and the like in `messages` that tools returned. Each comes with the number
    #: of its result among the `tool` messages. A model that cannot read one gets a note instead.
    tool_media: Sequence[tuple[int, dict[str, Any]]] = ()
    #: The longest lifetime that the request's cache marks ask for: `5m`, `1h` or empty.
    cache_ttl: str = ""
    claude: ClaudeHints | None = None
    #: Set for the three operations on audio, which have no `parameters`.
    audio: Audio | None = None


class Call(Struct, frozen=True, kw_only=True):
    """A request, together with the caller's options for routing it."""

    request: Request
    streaming: bool
    declared_class: str = ""
    service_tier: str = ""
    user: str = ""
    metadata: Mapping[str, str] = {}
    timeout_s: float | None = None
    session: str = ""
    wanted_ttft_s: float | None = None
    #: In agent mode, tool calls are sent whole, and a large `max_tokens` is not reserved in full.
    agent_mode: bool = False
    #: What part of its work an agent says this is: `main`, `subagent`, `auxiliary` and so on.
    agent_task: str = ""
    #: Set by the gateway: the virtual models through which `request.model` was reached.
    virtual_models: tuple[str, ...] = ()
    #: Set by the gateway for a fine-tuned model. `request.model` is then its base.
    tuned: TunedModel | None = None


def build_request(
    model: str,
    messages: Sequence[Message] | None,
    prompt: Any,
    max_tokens: int | None,
    parameters: dict[str, Any],
) -> Request:
    if not model:
        raise InvalidRequest("model is required", field="model")
    if bool(messages) == (prompt is not None):
        raise InvalidRequest(
            "give at least one message, or a prompt, but not both", field="messages"
        )
    # With `echo`, no new token at all is the way to score a prompt.
    if max_tokens is not None and not (max_tokens == 0 and parameters.get("echo")):
        checked(max_tokens, MaxTokens, "max_tokens")
    kept, features = read_parameters(parameters) if parameters else ({}, set())
    if "response_format" in kept and kept["response_format"]["type"] == "json_schema":
        features.add("json_schema")
    if len(kept.get("stop", ())) > 4:  # The limit of OpenAI, vLLM and most providers.
        features.add("more_than_4_stops")
    choice_count = kept.get("n", 1)
    marks = [kept["cache_control"]] if "cache_control" in kept else []
    for tool in kept.get("tools", ()):
        if mark := tool.get("cache_control") or (tool.get("function") or {}).get("cache_control"):
            marks.append(mark)
    if messages:
        _check_messages(messages, features, marks)
    else:
        prompt = _check_prompt(prompt)
        features.add("prompt")
        if isinstance(prompt, list):
            features.add("prompt_list")
            choice_count *= 1 if isinstance(prompt[0], int) else len(prompt)
    if choice_count > MAX_CHOICES:
        raise InvalidRequest(f"prompts times n may be at most {MAX_CHOICES}", field="prompt")
    return Request(
        model=model,
        operation=Operation.CHAT if messages else Operation.COMPLETION,
        messages=messages or (),
        prompt=prompt,
        max_tokens=max_tokens,
        parameters=kept,
        features=frozenset(features),
        choice_count=choice_count,
        tool_media=_tool_media(messages) if messages and features & MEDIA_FEATURES else (),
        cache_salt=_callers_salt(parameters),
        cache_ttl=longest_ttl(marks) if marks else "",
    )


def build_embedding_request(model: str, inputs: Any, parameters: dict[str, Any]) -> Request:
    """Builds a request whose `prompt` is a list of strings, or of lists of token ids."""
    if not model:
        raise InvalidRequest("model is required", field="model")
    if isinstance(inputs, str) or (inputs and isinstance(inputs, list) and type(inputs[0]) is int):
        inputs = [inputs]
    tokens = bool(inputs and isinstance(inputs, list) and isinstance(inputs[0], list))
    checked(inputs, _TokenInputs if tokens else _TextInputs, "input")
    kept, features = read_parameters(parameters)
    features |= {"embeddings", "token_inputs"} if tokens else {"embeddings"}
    return Request(
        model=model,
        operation=Operation.EMBEDDING,
        prompt=inputs,
        parameters=kept,
        features=frozenset(features),
    )


def build_rerank_request(
    model: str, query: str, documents: list[str], parameters: dict[str, Any]
) -> Request:
    """Builds a request whose `prompt` is the documents. The query is among its parameters."""
    if not model:
        raise InvalidRequest("model is required", field="model")
    checked(query, Annotated[str, _NOT_EMPTY], "query")
    checked(documents, Annotated[list[str], _INPUTS], "documents")
    kept, features = read_parameters(parameters)
    return Request(
        model=model,
        operation=Operation.RERANK,
        prompt=documents,
        parameters=kept | {"query": query},
        features=frozenset(features | {"rerank"}),
    )


def build_generate_request(
    model: str, token_ids: list[int], sampling: dict[str, Any], parameters: dict[str, Any]
) -> Request:
    """Builds a request whose `prompt` is token ids. `sampling_params` is among its parameters."""
    checked(token_ids, Annotated[_TokenIds, _NOT_EMPTY], "token_ids")
    sampling = dict(sampling)
    max_tokens = checked(
        sampling.pop("max_tokens", None), MaxTokens | None, "sampling_params.max_tokens"
    )
    kept, features = read_parameters(parameters)
    # Here `logprobs` is a count.
    known, sampled = read_parameters(sampling | {"logprobs": sampling.get("logprobs") is not None})
    check_nesting(sampling, "sampling_params")
    parts = checked(kept.get("content_parts", []), list[_Part], "content_parts")
    features.update(PART_FEATURES.get(part.type, "files") for part in parts)
    return Request(
        model=model,
        operation=Operation.GENERATE,
        prompt=token_ids,
        max_tokens=max_tokens,
        parameters=kept | {"sampling_params": sampling},
        features=frozenset(features | sampled | {"generate"}),
        choice_count=known.get("n", 1),
        cache_salt=_callers_salt(parameters),
    )


def _tool_media(messages: Sequence[Message]) -> list[tuple[int, dict[str, Any]]]:
    results = (message["content"] for message in messages if message["role"] == "tool")
    return [
        (number, part)
        for number, content in enumerate(results)
        if isinstance(content, list)
        for part in content
        if part["type"] not in ("text", "refusal")
    ]


def _callers_salt(parameters: dict[str, Any]) -> str:
    return str(parameters.get("cache_salt") or "")


def carries_token_ids(request: Request) -> bool:
    """Whether the reply will include token ids, as the reply to an RL rollout does."""
    return request.operation is Operation.GENERATE or bool(
        request.parameters.get("return_token_ids")
    )


def longest_ttl(marks: Iterable[Any]) -> str:
    """Returns the `Request.cache_ttl` of a request that has these cache marks, and at least one."""
    is_brief = all(not isinstance(m, dict) or m.get("ttl") in (None, "5m") for m in marks)
    return "5m" if is_brief else "1h"


def too_many_messages() -> InvalidRequest:
    return InvalidRequest(f"a request may have at most {MAX_MESSAGES} messages", field="messages")


def _check_messages(messages: Sequence[Message], features: set[str], marks: list[Any]) -> None:
    """Adds the features that the messages need, and their cache marks."""
    if len(messages) > MAX_MESSAGES:
        raise too_many_messages()
    check_nesting(messages, "messages")
    for number, message in enumerate(checked(messages, _Messages, "messages")):
        if message.role not in _ROLES:
            field = f"messages[{number}].role"
            raise InvalidRequest(f"{field} must be one of {', '.join(_ROLES)}", field=field)
        if message.content is None and message.role != "assistant":
            field = f"messages[{number}].content"
            raise InvalidRequest(f"{field} is required", field=field)
        if isinstance(message.content, list):
            for part in message.content:
                if part.type not in ("text", "refusal") or part.uuid is not None:
                    features.add(PART_FEATURES.get(part.type, "files"))
                if part.cache_control:
                    marks.append(part.cache_control)
        if message.cache_control:
            marks.append(message.cache_control)
        for call in message.tool_calls or ():
            if mark := call.get("cache_control"):
                marks.append(mark)


def _check_prompt(prompt: Any) -> Prompt:
    if not checked(prompt, str | list[Any], "prompt"):
        raise InvalidRequest("prompt is empty", field="prompt")
    if isinstance(prompt, list):
        if isinstance(prompt[0], str):
            checked(prompt, list[str], "prompt")
            prompt = _check_prompt(prompt[0]) if len(prompt) == 1 else prompt
        else:
            checked(prompt, _TokenIds if isinstance(prompt[0], int) else list[_TokenIds], "prompt")
    valid: Prompt = prompt
    return valid


def parsed_size(body: bytes, values: int) -> int:
    """Estimates the memory that a body of so many values takes until its request ends."""
    dense_values = max(0, values - len(body) // _BYTES_A_COMMA)
    # One emoji makes Python keep its whole string at four bytes a character.
    is_wide = len(body) > 1 << 20 and bool(b"\xf0" in body or _ESCAPED_EMOJI.search(body))
    return (BODY_COPIES + 3 * is_wide) * len(body) + _VALUE_BYTES * dense_values


def message_text(message: Message) -> str:
    """A message's text, whether its content is a string or a list of parts."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text", "") for part in content if part["type"] == "text")


def prompt_bytes(request: Request) -> tuple[bytes, int]:
    """Returns the text and the size that `read_prompt` gives."""
    return read_prompt(request)[:2]


def read_prompt(request: Request) -> tuple[bytes, int, PromptMedia]:
    """Returns the prompt in the order in which an engine reads it, its size, and its media.

    UTF-8 bytes follow tokens across languages better than characters do. An image or the like is a
    hash in the text. The size counts its estimated tokens, and all else that can be billed.
    """
    if audio := request.audio:
        heard_bytes = round(audio.size.seconds * TOKENS_PER_SECOND * BYTES_A_TOKEN)
        return b"", heard_bytes + audio.size.characters, NO_MEDIA
    parameters, other_bytes = request.parameters, len(request.reply_so_far)
    for name, value in parameters.items():
        if name != "tools" and isinstance(value, str | list | dict) and name not in _UNBILLED:
            other_bytes += len(_encode(value))
    if isinstance(prompt := request.prompt, str):
        text = prompt.encode()
        return text, len(text) + other_bytes, NO_MEDIA
    pieces: list[Any]  # Bytes, and the parts that are not text.
    has_parts = False
    if prompt and not isinstance(prompt[0], str):  # Four bytes a token, as text is taken to have.
        lists: Any = prompt if isinstance(prompt[0], list) else [prompt]
        pieces = [array("i", each).tobytes() for each in lists]
        if request.operation is Operation.GENERATE and (parts := parameters.get("content_parts")):
            pieces, has_parts = parts + pieces, True  # Their places among the ids are not known.
    else:
        if prompt and request.operation is Operation.RERANK:  # Each is read with the query.
            other_bytes *= len(prompt)
        pieces = list(map(_encode, filter(None, (prompt, parameters.get("tools")))))
    for message in request.messages:
        content = message.get("content")
        pieces.append(b"<%b>" % message["role"].encode())
        if isinstance(content, str):
            pieces.append(content.encode())
        elif content:
            separator = b""
            for part in content:
                if part["type"] == "text" and part.get("uuid") is None:
                    pieces += separator, part.get("text", "").encode()
                    separator = b"\n"
                else:
                    pieces.append(part)
                    has_parts = True
        if len(message) > len(_SPOKEN_KEYS) or content is None:
            for key in sorted(message.keys() - _NOT_OTHER_TEXT):
                if value := message[key]:
                    pieces.append(_encode(value))
    if has_parts:
        return _join_with_parts(pieces, other_bytes)
    text = b"".join(pieces)
    return text, len(text) + other_bytes, NO_MEDIA


def _join_with_parts(
    pieces: list[bytes | Message], other_bytes: int
) -> tuple[bytes, int, PromptMedia]:
    text, spans, media_bytes = bytearray(), list[Span](), 0
    for piece in pieces:
        if isinstance(piece, bytes):
            text += piece
            continue
        encoded = _encode({key: piece[key] for key in piece if key not in _CACHE_MARKS})
        text += b"%016x" % xxh3_64_intdigest(encoded)
        if piece["type"] not in SIZED_PARTS:
            other_bytes += max(_UNKNOWN_PART_BYTES, len(encoded))
        elif len(spans) < MAX_SIZED_PARTS and media_bytes < MAX_REQUEST_BYTES:
            size_class, tokens = size_of(piece, len(encoded) // BYTES_A_TOKEN)
            start = len(text) + media_bytes
            spans.append(Span(start, start + tokens * BYTES_A_TOKEN, size_class))
            media_bytes += tokens * BYTES_A_TOKEN
        else:
            other_bytes += len(encoded) if piece["type"] == "file" else FEWEST_PART_BYTES
    return bytes(text), len(text) + media_bytes + other_bytes, PromptMedia(spans)
