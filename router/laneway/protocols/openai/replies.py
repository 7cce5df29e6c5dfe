"""Writes replies in the shapes of the OpenAI API, whole or as server-sent events."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from laneway.core.errors import GatewayError
from laneway.core.events import Delta, Finish, Reply, TokenLogprob, ToolCall, Usage
from laneway.protocols.openai.statuses import error_body
from laneway.protocols.writer import Json, Writer, encode, one_line


class ReplyWriter(Writer):
    _ID_PREFIX: ClassVar[str]
    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _TEXT_EVENT: ClassVar[bytes]
    _REASONING_EVENT: ClassVar[bytes]

    def __init__(self, request_id: str, model: str, include_usage: bool = False) -> None:
        self._include_usage = include_usage
        self._head = {
            "id": self._ID_PREFIX + request_id,
            "created": int(time.time()),
            "model": model,
        }
        self._event_start = b"data: " + encode(self._head | {"object": self._CHUNK_OBJECT})[:-1]
        self._begun: set[int] = set()

    def whole(self, reply: Reply) -> bytes:
        choices = [
            self._whole_choice(choice) | {"finish_reason": reason}
            for choice, reason in zip(reply.choices, reply.finish.reasons, strict=True)
        ]
        body = {"object": self._WHOLE_OBJECT, "choices": choices}
        return encode(self._head | body | {"usage": _usage(reply.finish.usage)})

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join([self._event(self._chunk_choice(delta, None)) for delta in deltas])

    def text_event(self, text: str, is_reasoning: bool) -> bytes:
        if 0 not in self._begun:
            return self.events([Delta(reasoning=text) if is_reasoning else Delta(text)])
        shape = self._REASONING_EVENT if is_reasoning else self._TEXT_EVENT
        return shape % (self._event_start, one_line(text))

    def last_events(self, finish: Finish) -> bytes:
        events = [
            self._event(self._chunk_choice(Delta(index=index), reason))
            for index, reason in enumerate(finish.reasons)
        ]
        if self._include_usage and finish.usage:
            usage = encode(_usage(finish.usage))
            events.append(b'%b,"choices":[],"usage":%b}\n\n' % (self._event_start, usage))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def error_events(self, error: GatewayError) -> bytes:
        return b"data: %b\n\n" % error_body(error)

    def _event(self, choice: Json) -> bytes:
        return b'%b,"choices":[%b]}\n\n' % (self._event_start, one_line(choice))

    @abstractmethod
    def _whole_choice(self, choice: Delta) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, delta: Delta, reason: str | None) -> Json: ...


class ChatWriter(ReplyWriter):
    _ID_PREFIX = "chatcmpl-"
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    _TEXT_EVENT = b'%b,"choices":[{"index":0,"delta":{"content":%b},"finish_reason":null}]}\n\n'
    _REASONING_EVENT = _TEXT_EVENT.replace(b"content", b"reasoning")

    def _whole_choice(self, choice: Delta) -> Json:
        message: Json = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning"] = choice.reasoning
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = [_whole_tool_call(call) for call in choice.tool_calls]
        return {"index": choice.index, "message": message, "logprobs": _chat_logprobs(choice)}

    def _chunk_choice(self, delta: Delta, reason: str | None) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            fields["role"] = "assistant"
        if delta.reasoning:
            fields["reasoning"] = delta.reasoning
        if delta.tool_calls:
            fields["tool_calls"] = [_tool_call_piece(piece) for piece in delta.tool_calls]
        choice = {"index": delta.index, "delta": fields, "finish_reason": reason}
        if delta.logprobs:
            choice["logprobs"] = _chat_logprobs(delta)
        return choice


class TextWriter(ReplyWriter):
    _ID_PREFIX = "cmpl-"
    _WHOLE_OBJECT = _CHUNK_OBJECT = "text_completion"
    _TEXT_EVENT = b'%b,"choices":[{"index":0,"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'
    _REASONING_EVENT = _TEXT_EVENT.replace(b'"text":', b'"text":"","reasoning":')

    def __init__(self, request_id: str, model: str, include_usage: bool = False) -> None:
        super().__init__(request_id, model, include_usage)
        self._offsets: dict[int, int] = {}

    def _whole_choice(self, choice: Delta) -> Json:
        return self._chunk_choice(choice, None)

    def _chunk_choice(self, delta: Delta, reason: str | None) -> Json:
        self._begun.add(delta.index)
        logprobs = self._logprobs(delta) if delta.logprobs else None
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": logprobs,
            "finish_reason": reason,
        }

    def _logprobs(self, delta: Delta) -> Json:
        offsets = [self._offsets.get(delta.index, 0)]
        for entry in delta.logprobs:
            offsets.append(offsets[-1] + len(entry.token))
        self._offsets[delta.index] = offsets.pop()
        return {
            "tokens": [entry.token for entry in delta.logprobs],
            "token_logprobs": [entry.logprob for entry in delta.logprobs],
            "top_logprobs": [
                {other.token: other.logprob for other in entry.top_logprobs} or None
                for entry in delta.logprobs
            ],
            "text_offset": offsets,
        }


def _whole_tool_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _tool_call_piece(piece: ToolCall) -> Json:
    function = {"arguments": piece.arguments} | ({"name": piece.name} if piece.name else {})
    opening = {"id": piece.id, "type": "function"} if piece.id else {}
    return {"index": piece.index, "function": function} | opening


def _chat_logprobs(delta: Delta) -> dict[str, Sequence[TokenLogprob]] | None:
    return {"content": delta.logprobs} if delta.logprobs else None


def _usage(usage: Usage | None) -> Json | None:
    if usage is None:
        return None
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
