"""Writes a reply of the Messages API, whole or as server-sent events."""

import os
from collections.abc import Mapping

import msgspec

from laneway.core.choices import matched_stop, refusal_in
from laneway.core.errors import GatewayError
from laneway.core.events import Finish, Reply, Route, ToolCall, Usage
from laneway.core.request import BYTES_A_TOKEN, Request, prompt_bytes
from laneway.protocols.anthropic.errors import error_fields
from laneway.protocols.call_ids import packed_id, used_ids
from laneway.protocols.conversation import arguments_object
from laneway.protocols.thinking import UNSIGNED, Signed, Thinking, in_blocks, signed_in
from laneway.protocols.writer import (
    REASONING,
    REFUSAL,
    BlockWriter,
    Json,
    encode,
    named_event,
    one_line,
    only_choice,
)

# The vendors' own words for a reply that filled its context.
_CONTEXT_FULL = ("model_context_window_exceeded", "model_length")
_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":'
_DELTA_STARTS = (b'{"type":"text_delta","text":', b'{"type":"thinking_delta","thinking":')


class MessageWriter(BlockWriter):
    def __init__(
        self, request: Request, shows_thinking: bool, tool_names: Mapping[str, str]
    ) -> None:
        """`tool_names` has the caller's name for each tool, by the backend's."""
        super().__init__()
        self._head = {"id": f"msg_{os.urandom(12).hex()}", "type": "message"}
        self._head |= {"role": "assistant", "model": request.model}
        self._request, self._shows_thinking, self._tool_names = request, shows_thinking, tool_names
        self._used_ids = used_ids(request)
        self._route: Route | None = None
        self._index = -1
        self._delta_start = b""
        self._has_calls = self._has_refusal = False

    def whole(self, reply: Reply) -> bytes:
        choice, content, self._route = only_choice(reply), list[Json](), reply.route
        for delta in in_blocks(choice) if self._shows_thinking else ():
            unsigned = [Thinking(delta.reasoning, UNSIGNED)] if delta.reasoning else []
            content += msgspec.to_builtins(signed_in(delta) or unsigned)
        refusal = refusal_in(choice)
        content += [{"type": "text", "text": text} for text in (choice.text, refusal) if text]
        content += [self._tool_use(c, arguments_object(c.arguments)) for c in choice.tool_calls]
        self._has_calls, self._has_refusal = bool(choice.tool_calls), bool(refusal)
        rest = {"content": content, "usage": _usage(reply.finish.usage)}
        return encode(self._head | rest | self._ending(reply.finish))

    def routed(self, route: Route) -> None:
        self._route = route

    def first_events(self) -> bytes:
        if self._route:
            estimate = self._route.prompt_tokens
        else:  # It is still in the queue.
            estimate = prompt_bytes(self._request)[1] // BYTES_A_TOKEN
        empty: Json = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(Usage(max(1, estimate), 0)),
        }
        return named_event("message_start", {"message": self._head | empty})

    def text_event(self, text: str, kind: int) -> bytes:
        if kind == self._kind:
            return b"%b%b}}\n\n" % (self._delta_start, one_line(text))
        if kind == REASONING and not self._shows_thinking:
            return b""
        return self._open(kind) + self.text_event(text, kind)

    def ping(self) -> bytes:
        return named_event("ping", {})

    def last_events(self, finish: Finish) -> bytes:
        last = {"delta": self._ending(finish), "usage": _usage(finish.usage)}
        return self._close() + named_event("message_delta", last) + named_event("message_stop", {})

    def error_events(self, error: GatewayError) -> bytes:
        return named_event("error", error_fields(error))

    def _block_opened(self, kind: int) -> bytes:
        is_reasoning = kind == REASONING
        self._has_refusal |= kind == REFUSAL
        thinking = {"type": "thinking", "thinking": "", "signature": ""}
        event = self._start(thinking if is_reasoning else {"type": "text", "text": ""})
        self._delta_start = _DELTA % self._index + _DELTA_STARTS[is_reasoning]
        return event

    def _block_closed(self, kind: int) -> bytes:
        return self._thinking_closed(UNSIGNED) if kind == REASONING else self._stop()

    def _signed_block(self, block: Signed) -> bytes:
        if not self._shows_thinking:
            return b""
        if not isinstance(block, Thinking):
            return self._close() + self._start(msgspec.to_builtins(block)) + self._stop()
        opening = b"" if self._kind == REASONING else self.text_event(block.thinking, REASONING)
        self._kind = None
        return opening + self._thinking_closed(block.signature)

    def _thinking_closed(self, signature: str) -> bytes:
        return self._delta({"type": "signature_delta", "signature": signature}) + self._stop()

    def _call_block(self, call: ToolCall) -> bytes:
        self._has_calls = True
        json = encode(arguments_object(call.arguments)).decode()
        arguments = {"type": "input_json_delta", "partial_json": json}
        return self._start(self._tool_use(call, {})) + self._delta(arguments) + self._stop()

    def _start(self, block: Json) -> bytes:
        self._index += 1
        return named_event("content_block_start", {"index": self._index, "content_block": block})

    def _delta(self, delta: Json) -> bytes:
        return named_event("content_block_delta", {"index": self._index, "delta": delta})

    def _stop(self) -> bytes:
        return named_event("content_block_stop", {"index": self._index})

    def _tool_use(self, call: ToolCall, arguments: Json) -> Json:
        call_id, name = packed_id(call, self._used_ids), self._tool_names.get(call.name, call.name)
        return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}

    def _ending(self, finish: Finish) -> Json:
        told = finish.extras[0].choice if finish.extras and finish.extras[0] else {}
        ending: Json = {"stop_reason": "end_turn", "stop_sequence": None}
        if self._has_refusal or finish.reasons[0] == "content_filter":
            return ending | {"stop_reason": "refusal", "stop_details": {"type": "refusal"}}
        if finish.reasons[0] == "length":
            is_full = told.get("native_finish_reason") in _CONTEXT_FULL or self._fills(finish.usage)
            ending["stop_reason"] = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self._has_calls:  # After a call that was forced, backends say `stop`.
            ending["stop_reason"] = "tool_use"
        elif (stop := matched_stop(finish, 0)) in self._request.parameters.get("stop", ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        return ending

    def _fills(self, usage: Usage | None) -> bool:
        """Whether a reply filled the context short of `max_tokens`. Engines may spare a token."""
        if not (usage and self._route and self._route.context_tokens):
            return False
        room = self._route.context_tokens - usage.prompt_tokens - 1
        return room <= usage.completion_tokens < (self._request.max_tokens or 0)


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage(0, 0)
    cached = max(0, min(usage.cached_tokens, usage.prompt_tokens))
    written = min(usage.cache_write_tokens, usage.prompt_tokens - cached)
    counts: Json = {
        "input_tokens": usage.prompt_tokens - cached - written,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
    }
    if usage.dollars:
        counts["cost"] = usage.dollars
    if written:
        counts["cache_creation"] = {
            "ephemeral_5m_input_tokens": written - usage.cache_write_1h_tokens,
            "ephemeral_1h_input_tokens": usage.cache_write_1h_tokens,
        }
    return counts
