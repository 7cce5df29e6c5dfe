"""Writes replies in the shapes of the OpenAI API, whole or as server-sent events."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from laneway.core.errors import GatewayError
from laneway.core.events import Delta, Finish, Reply, TokenLogprob, ToolCall, Usage
from laneway.core.extras import Extras, join_extras
from laneway.protocols.statuses import error_body
from laneway.protocols.writer import Json, Writer, encode, one_line

_NO_EXTRAS = Extras()
# SDKs take these from a stream's last chunk.
_ON_EVERY_CHUNK = ("system_fingerprint", "service_tier", "output_mode")


class ReplyWriter(Writer):
    _ID_PREFIX: ClassVar[str]
    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    _TEXT_EVENT: ClassVar[bytes]
    _REASONING_EVENT: ClassVar[bytes]

    def __init__(self, request_id: str, model: str, include_usage: bool = False) -> None:
        self._include_usage = include_usage
        self._created = int(time.time())
        self._request_id, self._model = request_id, model
        self._chunk_head = self._own_fields(request_id, model, False)
        self._event_start = b"data: " + encode(self._chunk_head)[:-1]
        self._begun: set[int] = set()
        #: Another name under which reasoning is sent too, since its backend used that.
        self._reasoning_key = ""

    def whole(self, reply: Reply) -> bytes:
        extras = join_extras(choice.extras for choice in reply.choices) or _NO_EXTRAS
        self._reasoning_key = extras.reasoning_key
        choices = [
            self._whole_choice(choice) | {"finish_reason": reason}
            for choice, reason in zip(reply.choices, reply.finish.reasons, strict=True)
        ]
        body = {"choices": choices, "usage": _usage(reply.finish.usage, extras.usage)}
        return encode(extras.reply | self._own_fields(self._request_id, self._model, True) | body)

    def events(self, deltas: Sequence[Delta]) -> bytes:
        return b"".join(map(self._event, deltas))

    def text_event(self, text: str, is_reasoning: bool) -> bytes:
        if 0 not in self._begun or (is_reasoning and self._reasoning_key):
            return self.events([Delta(reasoning=text) if is_reasoning else Delta(text)])
        shape = self._REASONING_EVENT if is_reasoning else self._TEXT_EVENT
        return shape % (self._event_start, one_line(text))

    def last_events(self, finish: Finish) -> bytes:
        extras = finish.extras or [None] * len(finish.reasons)
        events = [
            self._event(Delta(index=index, extras=extras[index]), reason)
            for index, reason in enumerate(finish.reasons)
        ]
        if self._include_usage and finish.usage:
            usage = encode(_usage(finish.usage, (extras[0] or _NO_EXTRAS).usage))
            events.append(b'%b,"choices":[],"usage":%b}\n\n' % (self._event_start, usage))
        return b"".join([*events, b"data: [DONE]\n\n"])

    def error_events(self, error: GatewayError) -> bytes:
        return b"data: %b\n\n" % error_body(error)

    def _own_fields(self, request_id: str, model: str, is_whole: bool) -> Json:
        kind = self._WHOLE_OBJECT if is_whole else self._CHUNK_OBJECT
        return {
            "id": self._ID_PREFIX + request_id,
            "created": self._created,
            "model": model,
            "object": kind,
        }

    def _event(self, delta: Delta, reason: str | None = None) -> bytes:
        start = self._event_start
        if extras := delta.extras:
            self._reasoning_key = self._reasoning_key or extras.reasoning_key
            if extras.reply:
                lasting = {k: v for k, v in extras.reply.items() if k in _ON_EVERY_CHUNK}
                self._chunk_head = lasting | self._chunk_head
                self._event_start = b"data: " + one_line(self._chunk_head)[:-1]
                start = b"data: " + one_line(extras.reply | self._chunk_head)[:-1]
        return b'%b,"choices":[%b]}\n\n' % (start, one_line(self._chunk_choice(delta, reason)))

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
        extras = choice.extras or _NO_EXTRAS
        has_other_content = (
            choice.tool_calls or "refusal" in extras.message or "audio" in extras.message
        )
        content = choice.text or (None if has_other_content else "")
        message = (
            extras.message | {"role": "assistant", "content": content} | self._reasoning(choice)
        )
        if choice.tool_calls:
            message["tool_calls"] = [_whole_tool_call(call) for call in choice.tool_calls]
        own = {"index": choice.index, "message": message, "logprobs": _chat_logprobs(choice)}
        return extras.choice | own

    def _chunk_choice(self, delta: Delta, reason: str | None) -> Json:
        fields: Json = {"content": delta.text} if delta.text else {}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            fields["role"] = "assistant"
        if delta.reasoning:
            fields |= self._reasoning(delta)
        if delta.tool_calls:
            fields["tool_calls"] = [_tool_call_piece(piece) for piece in delta.tool_calls]
        choice = {"index": delta.index, "delta": fields, "finish_reason": reason}
        if delta.logprobs:
            choice["logprobs"] = _chat_logprobs(delta)
        if delta.extras:
            fields |= delta.extras.message
            choice |= delta.extras.choice
        return choice

    def _reasoning(self, delta: Delta) -> Json:
        names = filter(None, ("reasoning", self._reasoning_key)) if delta.reasoning else ()
        return dict.fromkeys(names, delta.reasoning)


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
        } | (delta.extras or _NO_EXTRAS).choice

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
    if call.extras and "type" in call.extras:
        return {"id": call.id} | call.extras
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function} | (call.extras or {})


def _tool_call_piece(piece: ToolCall) -> Json:
    fields: Json = {"index": piece.index} | (
        {"id": piece.id, "type": "function"} if piece.id else {}
    )
    if piece.name or piece.arguments or not piece.extras:
        fields["function"] = {"arguments": piece.arguments} | (
            {"name": piece.name} if piece.name else {}
        )
    return fields | (piece.extras or {})


def _chat_logprobs(delta: Delta) -> dict[str, Sequence[TokenLogprob]] | None:
    return {"content": delta.logprobs} if delta.logprobs else None


def _usage(usage: Usage | None, extras: Json) -> Json | None:
    if usage is None:
        return None
    prompt, completion = (
        extras.get(f"{part}_tokens_details", {}) for part in ("prompt", "completion")
    )
    if usage.dollars:  # OpenRouter and LiteLLM put it there too.
        extras = extras | {"cost": usage.dollars}
    if usage.cache_write_tokens:
        prompt = prompt | {"cache_write_tokens": usage.cache_write_tokens}
    return extras | {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": prompt | {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": completion | {"reasoning_tokens": usage.reasoning_tokens},
    }
