import asyncio
import json

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from laneway.client import Client, GenerateRequest, LanewayError
from laneway.v1 import inference_pb2 as pb
from tests.support.backend import HANG, delta, ending, event, failure, tool_piece
from tests.support.balancer import Balancer
from tests.support.rig import HI, Rig, until

SCHEMA = '{"type": "object", "properties": {"z": {}, "a": {"maximum": 5}}}'


def request(**fields):
    return GenerateRequest(**{"model": "m", "messages": HI} | fields)


async def test_the_route_comes_with_the_first_token_and_the_finish_last(serve, backend):
    price = {"input_per_mtok": 1e6, "output_per_mtok": 2e6}
    rig = await serve({"name": "only", "url": backend.url, "price": price})
    backend.default = [delta(role="assistant"), 0.01, delta(content="a"), 0.01, *ending()]
    first, *_, last = [response async for response in rig.grpc.generate(request())]
    assert (first.route.backend, first.route.hardware, first.delta.text) == ("only", "gpu", "a")
    assert "streamed" in first.route.reason
    finish = last.finish
    assert (finish.reason, finish.usage.prompt_tokens, finish.cost_dollars) == ("stop", 7, 13)
    assert 0 < finish.ttft.ToNanoseconds() <= finish.total_time.ToNanoseconds()


async def test_a_reply_with_no_token_still_has_a_route(rig, backend):
    backend.default = ending(completion=0)
    (only,) = [response async for response in rig.grpc.generate(request())]
    assert (only.route.backend, only.finish.reason) == ("only", "stop")
    assert not only.finish.HasField("ttft")


async def test_every_field_reaches_the_backend_in_the_openai_shape(rig, backend):
    messages = [
        {
            "role": "user",
            "content": "what?",
            "images": [{"data": b"\x89", "media_type": "image/png"}],
        },
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "f"}], "reasoning": "hm"},
        {"role": "tool", "content": "4", "tool_call_id": "c"},
    ]
    await rig.grpc.generate_unary(
        request(
            messages=messages,
            max_tokens=9,
            temperature=0,
            stop=["\n"],
            tools=[{"name": "f", "parameters_json": SCHEMA}],
            tool_choice={"name": "f"},
            parallel_tool_calls=False,
            response_format={"schema_json": SCHEMA},
            reasoning_effort="low",
            extra_parameters={"min_tokens": 2, "min_p": 0.5},
        )
    )
    body, schema = backend.seen[0].body, json.loads(SCHEMA)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iQ=="}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert body == {
        "model": "m",
        "messages": [
            {"role": "user", "content": [image, {"type": "text", "text": "what?"}]},
            {"role": "assistant", "content": "", "tool_calls": [call], "reasoning": "hm"},
            {"role": "tool", "content": "4", "tool_call_id": "c"},
        ],
        "max_tokens": 9,
        "temperature": 0,
        "stop": ["\n"],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "parallel_tool_calls": False,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "response", "schema": schema},
        },
        "reasoning_effort": "low",
        "min_tokens": 2,
        "min_p": 0.5,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert type(body["min_tokens"]) is int
    assert list(body["tools"][0]["function"]["parameters"]["properties"]) == ["z", "a"]


async def test_a_whole_reply_joins_reasoning_tool_calls_and_logprobs(rig, backend):
    logprobs = {"content": [{"token": "a", "logprob": -1, "bytes": [97], "top_logprobs": None}]}
    backend.default = [
        delta(reasoning="h"),
        delta(reasoning="m"),
        event(choices=[{"delta": {"content": "a"}, "logprobs": logprobs}]),
        tool_piece(0, "{", "f"),
        tool_piece(0, "}"),
        *ending("tool_calls"),
    ]
    reply = await rig.grpc.generate_unary(request())
    assert reply.choices[0] == pb.Choice(
        text="a",
        reasoning="hm",
        tool_calls=[{"id": "call_f", "name": "f", "arguments_json": "{}"}],
        logprobs=[{"token": "a", "logprob": -1, "token_bytes": b"a"}],
    )
    assert reply.finish.reason == "tool_calls"


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"model": ""}, "model"),
        ({"prompt": "both"}, "messages"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"latency_class": "urgent"}, "latency_class"),
        ({"tools": [{"name": "f", "parameters_json": "{"}]}, "tools[0].parameters_json"),
        ({"extra_parameters": {"model": "other"}}, "extra_parameters"),
        ({"extra_parameters": {"x": float("inf")}}, "extra_parameters"),
        ({"messages": [{"role": "user", "images": [{"data": b"x"}]}]}, "messages[0].images[0]"),
    ],
)
async def test_a_malformed_request_names_its_field_in_the_details(rig, fields, field):
    with pytest.raises(LanewayError) as caught:
        await rig.grpc.generate_unary(request(**fields))
    assert (caught.value.code, caught.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
    assert caught.value.request_id


async def test_a_refusal_carries_its_retry_hint(rig, backend):
    backend.default = failure(429, headers={"retry-after": "107"})
    with pytest.raises(LanewayError) as caught:
        await rig.grpc.generate_unary(request())
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert caught.value.retry_after_s == pytest.approx(107, abs=2)


async def test_a_deadline_reaches_the_engine(rig, backend):
    backend.default = [delta(content="a"), HANG]
    with pytest.raises(LanewayError) as caught:
        [_ async for _ in rig.grpc.generate(request(), timeout_s=1)]
    assert (caught.value.code, len(backend.seen)) == (grpc.StatusCode.DEADLINE_EXCEEDED, 1)
    await until(lambda: backend.open_replies == 0)


async def test_the_blocking_client_streams_lists_and_cancels_when_left(rig, backend):
    backend.answer([delta(content="a"), HANG])
    client = Client(rig.address)

    def use():
        for response in client.generate(request()):
            first = response.delta.text
            break
        with pytest.raises(LanewayError, match="NOT_FOUND"):
            list(client.generate(request(model="x")))
        return first, client.generate_unary(request()).choices[0].text, client.list_models()

    with client:
        seen = await asyncio.to_thread(use)
        await until(lambda: backend.open_replies == 0)
    assert seen == ("a", "one two three", [pb.Model(name="m", context_tokens=4_000_000)])


async def test_health_follows_the_backends(quick_probes, rig, backend):
    async with grpc.aio.insecure_channel(rig.address) as channel:
        asked = health_pb2.HealthCheckRequest(service="laneway.v1.InferenceService")
        watch = health_pb2_grpc.HealthStub(channel).Watch(asked)
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
        backend.healthy = False
        assert (await watch.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING


async def test_reflection_describes_the_service(rig):
    def methods():
        with grpc.insecure_channel(rig.address) as channel:
            pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))
            return set(pool.FindServiceByName("laneway.v1.InferenceService").methods_by_name)

    assert await asyncio.to_thread(methods) >= {"Generate", "GenerateUnary", "ListModels"}


async def test_an_old_connection_is_replaced_while_its_stream_goes_on(serve, backend, protocol):
    gateway = await serve({"name": "only", "url": backend.url}, connection_age="100ms")
    go = asyncio.Event()
    async with Balancer([{k: str(at) for k, at in gateway.gateway.addresses.items()}]) as balancer:
        rig = Rig.at(balancer.listen, gateway.session)
        backend.answer([delta(content="one"), go, delta(content=" two"), *ending()])
        stream = asyncio.create_task(rig.ask(protocol))
        await until(lambda: backend.seen)

        async def has_reconnected():
            assert not (await rig.ask(protocol)).error
            return balancer.connections > 3

        await until(has_reconnected, 30)
        go.set()
        assert (await stream).text == "one two"
        await rig.close()


async def test_explain_is_told_the_requests_own_deadline(rig):
    request = GenerateRequest(model="m", messages=HI)
    explained = [
        await rig.grpc.explain(request, unary=True, request_timeout_s=given, timeout_s=5)
        for given in (None, 5)
    ]
    assert [each.latency_class for each in explained] == ["standard", "interactive"]


async def test_a_call_may_have_its_own_id_and_its_class_in_metadata(rig):
    request = GenerateRequest(model="m", messages=HI)
    assert (await rig.grpc.generate_unary(request, request_id="mine")).route.request_id == "mine"
    reply = await rig.grpc._inference.GenerateUnary(
        request, metadata=[("x-laneway-class", "batch")]
    )
    assert (reply.route.latency_class, reply.finish.choices[0].reason) == ("batch", "stop")
