"""Reads a `GenerateRequest` into the form that the OpenAI server also produces."""

import base64
import re
from typing import Any

import msgspec
from google.protobuf.duration_pb2 import Duration
from google.protobuf.json_format import MessageToDict
from google.protobuf.struct_pb2 import Struct
from msgspec.structs import replace

from laneway.core.errors import InvalidRequest, quote
from laneway.core.parameters import GATEWAY_FIELDS
from laneway.core.request import (
    MAX_MESSAGES,
    Call,
    Message,
    Request,
    build_embedding_request,
    build_request,
    build_rerank_request,
    too_many_messages,
)
from laneway.protocols.conversation import chat_content
from laneway.v1 import inference_pb2 as pb

AnyRequest = (
    pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest | pb.TranscribeRequest | pb.SpeakRequest
)

_SCALARS = frozenset(
    {"temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "n"}
    | {
        "logprobs",
        "top_logprobs",
        "parallel_tool_calls",
        "reasoning_effort",
        "return_token_ids",
        "prompt_logprobs",
    }
)
_OWN_FIELDS = ("input", "encoding_format", "query", "documents", "top_n", "file", "stream_format")


def read_call(request: pb.GenerateRequest, streaming: bool, timeout_s: float | None) -> Call:
    if len(request.messages) > MAX_MESSAGES:  # Before each is made into a dictionary.
        raise too_many_messages()
    built = build_request(
        request.model,
        [_message(message, number) for number, message in enumerate(request.messages)],
        _prompt(request),
        request.max_tokens if request.HasField("max_tokens") else None,
        _parameters(request),
    )
    given = {"user": request.user, "service_tier": request.service_tier}
    hints = {name: value for name, value in given.items() if value}
    return Call(
        request=replace(built, hints=hints) if hints else built,
        streaming=streaming,
        declared_class=request.latency_class,
        user=request.user,
        metadata=dict(request.metadata),
        timeout_s=timeout_s,
        session=request.session_id,
        wanted_ttft_s=_wanted_ttft_s(request),
        service_tier=request.service_tier,
        agent_mode=request.agent_mode,
    )


def read_embedding_call(request: pb.EmbedRequest) -> Call:
    parameters = {"dimensions": request.dimensions} if request.HasField("dimensions") else {}
    inputs, parameters = list(request.inputs), with_extras(parameters, request)
    return plain_call(build_embedding_request(request.model, inputs, parameters), request)


def read_rerank_call(request: pb.RerankRequest) -> Call:
    if request.top_n < 0:
        raise InvalidRequest("top_n may not be negative", field="top_n")
    documents, parameters = list(request.documents), with_extras({}, request)
    built = build_rerank_request(request.model, request.query, documents, parameters)
    return plain_call(built, request)


def plain_call(request: Request, asked: AnyRequest, streaming: bool = False) -> Call:
    """Returns a call with only the fields for the gateway that every kind of request has."""
    return Call(
        request=request,
        streaming=streaming,
        declared_class=asked.latency_class,
        user=asked.user,
        metadata=dict(asked.metadata),
    )


def _prompt(request: pb.GenerateRequest) -> str | list[int] | None:
    if not request.HasField("prompt"):
        return list(request.prompt_token_ids) or None
    if request.prompt_token_ids:
        raise InvalidRequest("give prompt or prompt_token_ids, but not both", field="prompt")
    return request.prompt


def seconds_of(duration: Duration) -> float:
    return duration.seconds + duration.nanos / 1e9


def _wanted_ttft_s(request: pb.GenerateRequest) -> float | None:
    if not request.HasField("ttft_target"):
        return None
    seconds = seconds_of(request.ttft_target)
    if seconds < 0:
        raise InvalidRequest("ttft_target may not be negative", field="ttft_target")
    return seconds


def _parameters(request: pb.GenerateRequest) -> dict[str, Any]:
    parameters = {field.name: v for field, v in request.ListFields() if field.name in _SCALARS}
    if request.stop:
        parameters["stop"] = list(request.stop)
    if request.tools:
        parameters["tools"] = [_tool(tool, number) for number, tool in enumerate(request.tools)]
    if (choice := request.tool_choice).mode or choice.name:
        named = {"type": "function", "function": {"name": choice.name}}
        parameters["tool_choice"] = choice.mode or named
    if (wanted := request.response_format).json_object or wanted.schema_json:
        parameters["response_format"] = _response_format(wanted)
    elif wanted.name or wanted.strict:
        raise InvalidRequest("response_format needs its schema_json", field="response_format")
    return with_extras(parameters, request)


def with_extras(parameters: dict[str, Any], request: AnyRequest) -> dict[str, Any]:
    if request.HasField("extra_parameters"):
        for name, value in read_struct(request.extra_parameters, "extra_parameters").items():
            if name in parameters or name in GATEWAY_FIELDS or name in _OWN_FIELDS:
                cause = f"extra_parameters may not set {quote(name)}; use the request's own fields"
                raise InvalidRequest(cause, field="extra_parameters")
            parameters[name] = value
    return parameters


def read_struct(struct: Struct, field: str) -> dict[str, Any]:
    try:
        return {name: _with_integers(value) for name, value in MessageToDict(struct).items()}
    except ValueError as error:
        raise InvalidRequest(f"{field}: {error}", field=field) from None


def _with_integers(value: Any) -> Any:
    """A protobuf `Struct` holds every number as a double, and strict servers refuse 5.0 for 5."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _message(message: pb.Message, number: int) -> Message:
    fields: Message = {"role": message.role, "content": message.content}
    if message.parts:
        fields["content"] = _parts(message, f"messages[{number}].parts")
    elif message.images:
        text = [{"type": "text", "text": message.content}] if message.content else []
        fields["content"] = [
            _image(image, f"messages[{number}].images[{position}]")
            for position, image in enumerate(message.images)
        ] + text
    if message.tool_calls:
        fields["tool_calls"] = [
            _tool_call(call, f"messages[{number}].tool_calls[{place}]")
            for place, call in enumerate(message.tool_calls)
        ]
    if message.extras_json:
        fields = _json_object(message.extras_json, f"messages[{number}].extras_json") | fields
    for name in ("tool_call_id", "reasoning", "name"):
        if value := getattr(message, name):
            fields[name] = value
    return fields


def _tool_call(call: pb.ToolCall, field: str) -> dict[str, Any]:
    extras = _json_object(call.extras_json, f"{field}.extras_json") if call.extras_json else {}
    function = {"name": call.name, "arguments": call.arguments_json or "{}"}
    return (
        extras
        | {"id": call.id}
        | ({} if "type" in extras else {"type": "function", "function": function})
    )


def _parts(message: pb.Message, field: str) -> str | list[dict[str, Any]]:
    if message.content or message.images:
        raise InvalidRequest(f"{field} takes the place of content and images", field=field)
    return chat_content(
        [
            _image(part.image, f"{field}[{place}].image") if part.HasField("image") else part.text
            for place, part in enumerate(message.parts)
        ]
    )


def _image(image: pb.Image, field: str) -> dict[str, Any]:
    url = image.url
    if image.data and re.fullmatch(r"image/[\w.+-]+", image.media_type):
        url = f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
    if not url:
        cause = f"{field} needs a url, or data with a media_type such as image/png"
        raise InvalidRequest(cause, field=field)
    detail = {"detail": image.detail} if image.detail else {}
    return {"type": "image_url", "image_url": {"url": url} | detail}


def _tool(tool: pb.Tool, number: int) -> dict[str, Any]:
    function: dict[str, Any] = {"name": tool.name}
    if tool.description:
        function["description"] = tool.description
    if tool.parameters_json:
        function["parameters"] = _json_object(
            tool.parameters_json, f"tools[{number}].parameters_json"
        )
    if tool.strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def _response_format(wanted: pb.ResponseFormat) -> dict[str, Any]:
    if not wanted.schema_json:
        return {"type": "json_object"}
    schema = _json_object(wanted.schema_json, "response_format.schema_json")
    strict = {"strict": True} if wanted.strict else {}
    named = {"name": wanted.name or "response", "schema": schema}
    return {"type": "json_schema", "json_schema": named | strict}


def _json_object(text: str, field: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRequest(f"{field} is not a JSON object: {error}", field=field) from None
