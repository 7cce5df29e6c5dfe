"""Calls the Responses and Messages APIs, and holds every event to its SDK's types and order."""

import json
from dataclasses import dataclass, field

import anthropic
import openresponses_types
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.rig import HI

_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)
PATHS = {"responses": "/v1/responses", "messages": "/v1/messages"}


@dataclass
class Turn:
    """What either API gave. A block is (`reasoning` or `text`, text), or (`call`, name, input)."""

    blocks: list = field(default_factory=list)
    #: The last response, or the message with its last delta.
    body: dict = field(default_factory=dict)
    error: dict | None = None
    status: int = 200
    headers: dict = field(default_factory=dict)
    pings: int = 0
    #: The usage in a Messages stream's first event.
    first_usage: dict | None = None

    def joined(self, kind):
        return "".join(block[1] for block in self.blocks if block[0] == kind)


def events_in(stream):
    for lines in (block.splitlines() for block in stream.decode().split("\n\n")):
        if lines and not lines[0].startswith(":"):
            name, data = lines
            event = json.loads(data.removeprefix("data: "))
            assert name == f"event: {event['type']}"
            yield event


def response_blocks(response):
    Response.model_validate(response | {"error": None})  # The SDK lacks some of Codex's codes.
    if all(tool["type"] == "function" for tool in response["tools"]):
        openresponses_types.ResponseResource.model_validate(response)
    for item in response["output"]:
        if item["type"] == "reasoning":
            yield "reasoning", item["summary"][0]["text"]
        elif item["type"] == "message":
            (part,) = item["content"]
            yield ("text", part["text"]) if "text" in part else ("refusal", part["refusal"])
        elif item["type"] == "tool_search_call":
            yield "call", "tool_search", item["arguments"]
        elif item["type"] == "custom_tool_call":
            yield "call", item["name"], item["input"]
        else:
            yield "call", item["name"], json.loads(item["arguments"])


def message_blocks(message):
    anthropic.types.Message.model_validate(message)
    for block in message["content"]:
        if block["type"] == "tool_use":
            yield "call", block["name"], block["input"]
        else:
            yield ("text", block["text"]) if "text" in block else ("reasoning", block["thinking"])


def read_response_stream(stream):
    events, done, open_item, text = list(events_in(stream)), [], None, ""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    for event in events:
        if event["type"] != "response.failed":
            _RESPONSE_EVENT.validate_python(event)
        if "item_id" in event:
            assert (event["item_id"], event["output_index"]) == (open_item["id"], len(done))
        if event["type"] == "response.output_item.added":
            assert not open_item
            open_item, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            assert event["item"]["id"] == open_item["id"]
            done, open_item = [*done, event["item"]], None
        elif "delta" in event:
            text += event["delta"]
        elif whole := [
            event[key] for key in ("text", "refusal", "arguments", "input") if key in event
        ]:
            assert whole == [text]
    response = events[-1]["response"]
    assert events[-1]["type"] == f"response.{response['status']}"
    assert (response["id"], response["output"]) == (events[0]["response"]["id"], done)
    assert response["error"] or not open_item
    pings = stream.count(b": ping\n")
    return Turn(list(response_blocks(response)), response, response["error"], pings=pings)


def read_message_stream(stream):
    events = [event for event in events_in(stream) if event["type"] != "ping"]
    assert events[0]["type"] == "message_start"
    error = events.pop()["error"] if events[-1]["type"] == "error" else None
    message, open_block = events[0]["message"], None
    first_usage = message["usage"]
    for event in events:
        _MESSAGE_EVENT.validate_python(event)
        if "index" in event:
            assert event["index"] == len(message["content"])
        if event["type"] == "content_block_start":
            assert not open_block
            open_block = event["content_block"]
        elif event["type"] == "content_block_delta":
            (_, _), (key, value) = event["delta"].items()
            open_block[key] = open_block.get(key, "") + value
        elif event["type"] == "content_block_stop":
            if "partial_json" in open_block:
                open_block["input"] = json.loads(open_block.pop("partial_json"))
            message["content"].append(open_block)
            open_block = None
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": event["usage"]}
    assert error or (events[-1]["type"] == "message_stop" and not open_block)
    blocks, pings = list(message_blocks(message)), stream.count(b"event: ping")
    return Turn(blocks, message, error, pings=pings, first_usage=first_usage)


def tool_for(api, name):
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    if api == "messages":
        return {"name": name, "input_schema": schema}
    return {"type": "function", "name": name, "parameters": schema}


async def ask(rig, api, history=HI, stream=True, headers=None, limit=None, **fields):
    if api == "messages":
        body = {"messages": history, "max_tokens": limit or 100}
    else:
        body = {"input": history, "max_output_tokens": limit}
    body |= {"model": "m", "stream": stream} | fields
    async with rig.session.post(rig.url + PATHS[api], json=body, headers=headers) as reply:
        content = await reply.read()
    if reply.content_type == "text/event-stream":
        turn = (read_message_stream if api == "messages" else read_response_stream)(content)
    elif reply.ok:
        body = json.loads(content)
        turn = Turn(list((message_blocks if api == "messages" else response_blocks)(body)), body)
    else:
        body = json.loads(content)
        assert (body.get("type") == "error") == (api == "messages")
        turn = Turn(error=body["error"])
    turn.status, turn.headers = reply.status, reply.headers
    return turn
