"""Replies of the Messages API, for a scripted backend to send."""

import json

THOUGHT = {"type": "thinking", "thinking": "Let me look.", "signature": "c2lnbmVk"}
UNSHOWN = {"type": "thinking", "thinking": "", "signature": "b21pdHRlZA=="}
REDACTED = {"type": "redacted_thinking", "data": "aGlkZGVu"}
COUNTS = {"input_tokens": 7, "output_tokens": 1}


def text(words):
    return {"type": "text", "text": words}


def use(call_id="toolu_1", name="look", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def named(kind, **fields):
    data = json.dumps({"type": kind} | fields, ensure_ascii=False)
    return f"event: {kind}\ndata: {data}\n\n".encode()


def _halves(kind, key, whole):
    halves = whole[: len(whole) // 2], whole[len(whole) // 2 :]
    return [{"type": kind, key: half} for half in halves]


def block_events(index, block):
    start, deltas = block, []
    if block["type"] == "text":
        start, deltas = text(""), _halves("text_delta", "text", block["text"])
    elif block["type"] == "thinking":
        start = block | {"thinking": "", "signature": ""}
        deltas = _halves("thinking_delta", "thinking", block["thinking"])
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    elif block["type"] == "tool_use":
        arguments = json.dumps(block["input"]) if block["input"] else ""
        start, deltas = (
            block | {"input": {}},
            _halves("input_json_delta", "partial_json", arguments),
        )
    return [
        named("content_block_start", index=index, content_block=start),
        *(named("content_block_delta", index=index, delta=delta) for delta in deltas),
        named("content_block_stop", index=index),
    ]


def message(*blocks, reason=None, stop=None, usage=COUNTS, output_tokens=3):
    """Returns the events of a whole reply."""
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    has_call = any(block["type"] == "tool_use" for block in blocks)
    ending = {
        "stop_reason": reason or ("tool_use" if has_call else "end_turn"),
        "stop_sequence": stop,
    }
    return [
        named("message_start", message=head | {"usage": usage}),
        named("ping"),
        *(event for index, block in enumerate(blocks) for event in block_events(index, block)),
        named("message_delta", delta=ending, usage={"output_tokens": output_tokens}),
        named("message_stop"),
    ]
