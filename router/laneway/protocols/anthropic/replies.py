"""Writes a reply of the Messages API, whole or as server-sent events."""

import os
from collections.abc import Sequence

from laneway.core.errors import GatewayError
from laneway.core.events import Finish, Reply, ToolCall, Usage
from laneway.protocols.anthropic.errors import error_fields
from laneway.protocols.call_ids import packed_id
from laneway.protocols.conversation import arguments_object
from laneway.protocols.writer import BlockWriter, Json, encode, named_event, one_line, only_choice

# Some clients drop a thinking block that has no signature. This one proves nothing.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":'
_DELTA_STARTS = (b'{"type":"text_delta","text":', b'{"type":"thinking_delta","thinking":')


class MessageWriter(BlockWriter):
    def __init__(self, model: str, shows_thinking: bool, stops: Sequence[str]) -> None:
        super().__init__()
        self._head = {"id": f"msg_{os.urandom(12).hex()}", "type": "message"}
        self._head |= {"role": "assistant", "model": model}
        self._shows_thinking, self._stops = shows_thinking, stops
        self._index = -1
        self._delta_start = b""
        self._has_calls = False

    def whole(self, reply: Reply) -> bytes:
        choice, content = only_choice(reply), list[Json]()
        if choice.reasoning and self._shows_thinking:
            thinking = {"thinking": choice.reasoning, "signature": _SIGNATURE}
            content.append({"type": "thinking"} | thinking)
        if choice.text:
            content.append({"type": "text", "text": choice.text})
        content += [_tool_use(call, arguments_object(call.arguments)) for call in choice.tool_calls]
        self._has_calls = bool(choice.tool_calls)
        rest = {"content": content, "usage": _usage(reply.finish.usage)}
        return encode(self._head | rest | self._ending(reply.finish))

    def first_events(self) -> bytes:
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(None),
        }
        return named_event("message_start", {"message": self._head | empty})

    def text_event(self, text: str, is_reasoning: bool) -> bytes:
        if is_reasoning is self._is_reasoning:
            return b"%b%b}}\n\n" % (self._delta_start, one_line(text))
        if is_reasoning and not self._shows_thinking:
            return b""
        return self._open(is_reasoning) + self.text_event(text, is_reasoning)

    def ping(self) -> bytes:
        return named_event("ping", {})

    def last_events(self, finish: Finish) -> bytes:
        last = {"delta": self._ending(finish), "usage": _usage(finish.usage)}
        return self._close() + named_event("message_delta", last) + named_event("message_stop", {})

    def error_events(self, error: GatewayError) -> bytes:
        return named_event("error", error_fields(error))

    def _block_opened(self, is_reasoning: bool) -> bytes:
        thinking = {"type": "thinking", "thinking": "", "signature": ""}
        event = self._start(thinking if is_reasoning else {"type": "text", "text": ""})
        self._delta_start = _DELTA % self._index + _DELTA_STARTS[is_reasoning]
        return event

    def _block_closed(self, is_reasoning: bool) -> bytes:
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        return (self._delta(signature) if is_reasoning else b"") + self._stop()

    def _call_block(self, call: ToolCall) -> bytes:
        self._has_calls = True
        json = encode(arguments_object(call.arguments)).decode()
        arguments = {"type": "input_json_delta", "partial_json": json}
        return self._start(_tool_use(call, {})) + self._delta(arguments) + self._stop()

    def _start(self, block: Json) -> bytes:
        self._index += 1
        return named_event("content_block_start", {"index": self._index, "content_block": block})

    def _delta(self, delta: Json) -> bytes:
        return named_event("content_block_delta", {"index": self._index, "delta": delta})

    def _stop(self) -> bytes:
        return named_event("content_block_stop", {"index": self._index})

    def _ending(self, finish: Finish) -> Json:
        """Some backends say `stop` after a call that was forced, so the calls themselves decide."""
        reason = _STOP_REASONS.get(finish.reasons[0], "tool_use" if self._has_calls else "end_turn")
        told = finish.extras[0].choice if finish.extras and finish.extras[0] else {}
        stop = told.get("stop_reason") or told.get("matched_stop")  # As vLLM and SGLang name it.
        if reason == "end_turn" and stop in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return {"stop_reason": reason, "stop_sequence": None}


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": packed_id(call), "name": call.name, "input": arguments}


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage(0, 0)
    cached = max(0, min(usage.cached_tokens, usage.prompt_tokens))
    return {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
    }
