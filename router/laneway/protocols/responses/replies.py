"""Writes a reply of the Responses API, whole or as server-sent events."""

import os
import re
import time

from laneway.core.choices import json_object
from laneway.core.errors import GatewayError, GatewayFull, InvalidRequest, Overloaded
from laneway.core.events import Finish, Reply, ToolCall, Usage
from laneway.protocols.call_ids import packed_id
from laneway.protocols.conversation import arguments_object
from laneway.protocols.responses.tools import TOOL_SEARCH, Toolbox
from laneway.protocols.statuses import status_and_headers
from laneway.protocols.thinking import Signed, Thinking, in_blocks, packed
from laneway.protocols.writer import (
    REASONING,
    REFUSAL,
    TEXT,
    BlockWriter,
    Json,
    encode,
    named_event,
    one_line,
    only_choice,
)

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
# By kind of block: the events' names for its part and its text, and the field that has the text.
# Reasoning is streamed as a summary, which is the one form whose events every client knows.
_NAMES = {
    TEXT: ("content_part", "output_text", "text"),
    REASONING: ("reasoning_summary_part", "reasoning_summary_text", "text"),
    REFUSAL: ("content_part", "refusal", "refusal"),
}
# Codex's idle timeout of five minutes counts no comments, so some pings are events.
_PINGS_AN_EVENT = 12
# Those leave out what may be megabytes of the request.
_UNECHOED: Json = {"instructions": None, "tools": [], "metadata": {}}
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+", re.ASCII)


class ResponseWriter(BlockWriter):
    def __init__(self, echoed: Json, toolbox: Toolbox, is_stored: bool) -> None:
        super().__init__()
        self._unique = os.urandom(16).hex()
        #: The response as it stands, and its finished items.
        self.output: list[Json] = []
        self.response: Json = {
            "id": f"resp_{self._unique}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": is_stored,
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage")),
            **echoed,
            "output": self.output,
        }
        self._toolbox = toolbox
        self._sequence = -1
        self._pings = 0
        self._status = "completed"
        # Of the open block: its text, the fields that place an event in it, and a delta's start.
        self._text: list[str] = []
        self._place: Json = {}
        self._delta_start = b""

    def whole(self, reply: Reply) -> bytes:
        self.conclude(reply)
        return encode(self.response)

    def conclude(self, reply: Reply) -> bytes:
        """Completes `response`, once. Returns the events of a stream up to its last."""
        if self.response["status"] != "in_progress":
            return b""
        if reply.choices:
            self.events(in_blocks(only_choice(reply)))
        if cause := _INCOMPLETE.get(reply.finish.reasons[0]):
            self._status, self.response["incomplete_details"] = "incomplete", {"reason": cause}
        else:
            self.response["completed_at"] = int(time.time())
        self.response |= {"status": self._status, "usage": _usage(reply.finish.usage)}
        return self._close()

    def first_events(self) -> bytes:
        return self._response_event("created") + self._response_event("in_progress")

    def text_event(self, text: str, kind: int) -> bytes:
        if kind != self._kind:
            return self._open(kind) + self.text_event(text, kind)
        self._text.append(text)
        self._sequence += 1
        return b'%b%d,"delta":%b}\n\n' % (self._delta_start, self._sequence, one_line(text))

    def ping(self) -> bytes:
        self._pings += 1
        if self._pings % _PINGS_AN_EVENT:
            return super().ping()
        return self._event("in_progress", {"response": self.response | _UNECHOED})

    def last_events(self, finish: Finish) -> bytes:
        """Call `conclude` first."""
        return self._response_event(self._status)

    def error_events(self, error: GatewayError) -> bytes:
        """Uses the codes on which Codex stops or tries again, and the words for how soon."""
        code, message = "server_error", str(error)
        if isinstance(error, Overloaded | GatewayFull):
            wait_s = status_and_headers(error)[1]["retry-after"]
            code, message = "rate_limit_exceeded", f"{message}; try again in {wait_s}s"
        elif isinstance(error, InvalidRequest):
            code = error.code if error.code == "context_length_exceeded" else "invalid_prompt"
        failure = {"code": code, "message": message}
        self.response |= {"status": "failed", "error": failure, "store": False}
        return self._response_event("failed")

    def _block_opened(self, kind: int) -> bytes:
        part_name, text_name, _ = _NAMES[kind]
        item = self._item(kind, None)
        self._place = {"item_id": item["id"], "output_index": len(self.output)}
        self._place["summary_index" if kind == REASONING else "content_index"] = 0
        fields: Json = self._place | ({"logprobs": []} if kind == TEXT else {})
        event = named_event(f"response.{text_name}.delta", fields)
        self._delta_start = event.removesuffix(b"}\n\n") + b',"sequence_number":'
        part = self._place | {"part": _part(kind, "")}
        return self._item_event("added", item) + self._event(f"{part_name}.added", part)

    def _block_closed(self, kind: int, signed: Signed | None = None) -> bytes:
        part_name, text_name, key = _NAMES[kind]
        text, self._text = "".join(self._text), []
        done: Json = self._place | {key: text} | ({"logprobs": []} if kind == TEXT else {})
        item = self._item(kind, text) | ({"encrypted_content": packed(signed)} if signed else {})
        return (
            self._event(f"{text_name}.done", done)
            + self._event(f"{part_name}.done", self._place | {"part": _part(kind, text)})
            + self._item_event("done", item)
        )

    def _signed_block(self, block: Signed) -> bytes:
        if self._kind == REASONING and isinstance(block, Thinking):
            self._kind = None
            return self._block_closed(REASONING, block)
        closing = self._close()
        item = self._item(REASONING, None) | {"encrypted_content": packed(block)}
        return closing + self._item_event("added", item) + self._item_event("done", item)

    def _call_block(self, call: ToolCall) -> bytes:
        tool = self._toolbox.called(call.name)
        call_id = packed_id(call, self._toolbox.used_ids)
        if tool.kind == TOOL_SEARCH:
            return self._search_block(call_id, arguments_object(call.arguments))
        if tool.kind == "custom":
            kind, prefix, key, value = "custom_tool_call", "ctc", "input", _custom_input(call)
        else:
            kind, prefix, key, value = "function_call", "fc", "arguments", call.arguments
        item = {"type": kind, "id": self._item_id(prefix), "call_id": call_id, "name": tool.name}
        item |= {"namespace": tool.namespace} if tool.namespace else {}
        place = {"item_id": item["id"], "output_index": len(self.output)}
        return (
            self._item_event("added", item | {key: "", "status": "in_progress"})
            + self._event(f"{kind}_{key}.delta", place | {"delta": value})
            + self._event(f"{kind}_{key}.done", place | {key: value, "name": tool.name})
            + self._item_event("done", item | {key: value, "status": "completed"})
        )

    def _search_block(self, call_id: str, arguments: Json) -> bytes:
        item = {
            "type": "tool_search_call",
            "id": self._item_id("tsc"),
            "call_id": call_id,
            "execution": "client",
            "arguments": arguments,
        }
        added = self._item_event("added", item | {"status": "in_progress"})
        return added + self._item_event("done", item | {"status": "completed"})

    def _item(self, kind: int, text: str | None) -> Json:
        """Builds the open block's item: as it starts, or with its whole text."""
        parts = [] if text is None else [_part(kind, text)]
        if kind == REASONING:
            raw = [part | {"type": "reasoning_text"} for part in parts]
            return {
                "type": "reasoning",
                "id": self._item_id("rs"),
                "summary": parts,
                "content": raw,
            }
        status = "in_progress" if text is None else self._status
        message = {"type": "message", "id": self._item_id("msg"), "role": "assistant"}
        return message | {"status": status, "content": parts}

    def _item_id(self, prefix: str) -> str:
        return f"{prefix}_{self._unique}_{len(self.output)}"

    def _item_event(self, step: str, item: Json) -> bytes:
        event = self._event(f"output_item.{step}", {"output_index": len(self.output), "item": item})
        if step == "done":
            self.output.append(item)
        return event

    def _response_event(self, name: str) -> bytes:
        return self._event(name, {"response": self.response})

    def _event(self, name: str, fields: Json) -> bytes:
        self._sequence += 1
        return named_event(f"response.{name}", fields | {"sequence_number": self._sequence})


def response_of_item(item_id: str) -> str:
    """Returns the id of the response that has an output item, or nothing for a foreign id."""
    return f"resp_{match[1]}" if (match := _ITEM_ID.fullmatch(item_id)) else ""


def _part(kind: int, text: str) -> Json:
    if kind == REFUSAL:
        return {"type": "refusal", "refusal": text}
    if kind == REASONING:
        return {"type": "summary_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _custom_input(call: ToolCall) -> str:
    text = (json_object(call.arguments) or {}).get("input")
    return text if isinstance(text, str) else call.arguments


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage(0, 0)
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    } | ({"cost": usage.dollars} if usage.dollars else {})
