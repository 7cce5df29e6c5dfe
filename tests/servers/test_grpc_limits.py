"""Every limit on a gRPC message's shape holds before the message is parsed."""

import grpc
import pytest
from google.protobuf.struct_pb2 import Struct
from grpc_health.v1 import health_pb2, health_pb2_grpc

from laneway.core.errors import InvalidRequest
from laneway.servers.grpc.parsing import parse
from laneway.v1 import admin_pb2, jobs_pb2
from laneway.v1 import inference_pb2 as pb

LIMIT = 20_000
DENSE = '{"a":[' + "[]," * (LIMIT // 2) + "[]]}"
THIRD = '{"a":[' + "[]," * (LIMIT // 5) + "[]]}"
MANY, NESTED = ["a"] * (LIMIT + 1), LIMIT // 6
STRUCT = {"a": [1] * NESTED}
MAP = {str(n): "" for n in range(NESTED)}


def generate(**fields):
    return pb.GenerateRequest(model="m", **fields)


def message(**fields):
    return generate(messages=[{"role": "user", **fields}])


TOO_MANY = {
    "parameters_json": generate(tools=[{"parameters_json": DENSE}]),
    "schema_json": generate(response_format={"schema_json": DENSE}),
    "a message's extras_json": message(extras_json=DENSE),
    "a call's extras_json": message(tool_calls=[{"extras_json": DENSE}]),
    "arguments_json": message(tool_calls=[{"arguments_json": DENSE}]),
    "several fields together": generate(
        tools=[{"parameters_json": THIRD}] * 2, messages=[{"extras_json": THIRD}]
    ),
    "packed token ids": generate(prompt_token_ids=[1] * (LIMIT + 1)),
    "stop": generate(stop=MANY),
    "tools": generate(tools=[{"name": "name"}] * NESTED),
    "parts": message(parts=[{"text": "text"}] * NESTED),
    "images": message(images=[{"url": "http"}] * NESTED),
    "metadata": generate(metadata=MAP),
    "extra_parameters": generate(extra_parameters=STRUCT),
    "Explain": pb.ExplainRequest(request=message(extras_json=DENSE)),
    "CountTokens": pb.CountTokensRequest(request=message(extras_json=DENSE)),
    "inputs": pb.EmbedRequest(inputs=MANY),
    "documents": pb.RerankRequest(documents=MANY),
    "a job's parameters": jobs_pb2.CreateJobRequest(spec={"batch": {"parameters": STRUCT}}),
    "a job's metadata": jobs_pb2.CreateJobRequest(spec={"metadata": MAP}),
    "group_by": admin_pb2.GetUsageRequest(group_by=MANY),
}
WITHIN = {
    "commas in a prompt": message(content="a, " * LIMIT),
    "commas in a file": jobs_pb2.CreateJobRequest(data=b"a, " * LIMIT),
    "ids of several bytes": generate(prompt_token_ids=[100_000] * (LIMIT - 10)),
}


@pytest.fixture
def entry(rig, monkeypatch):
    monkeypatch.setattr("laneway.servers.grpc.parsing.MAX_VALUES", LIMIT)
    with rig.gateway.permits.hold_for("") as entry:
        yield entry


async def verdict(request, entry):
    try:
        return "whole" if await parse(request.SerializeToString(), type(request), entry) else ""
    except InvalidRequest as error:
        return error.cause.partition(", counting")[0]


async def test_all_of_a_messages_values_count_against_one_limit(entry):
    verdicts = {name: await verdict(each, entry) for name, each in (TOO_MANY | WITHIN).items()}
    refusal = "a request may have at most 20,000 values"
    assert verdicts == dict.fromkeys(TOO_MANY, refusal) | dict.fromkeys(WITHIN, "whole")


@pytest.mark.parametrize("padding", [0, 20_000])
async def test_a_struct_that_is_too_deep_is_told_the_limit(entry, padding):
    def nested(depth):
        request = generate(prompt="a" * padding)
        level: Struct = request.extra_parameters
        for _ in range(depth - 1):
            level = level.get_or_create_struct("a")
        level["a"] = 1
        return request.SerializeToString()

    assert await parse(nested(32), pb.GenerateRequest, entry)
    with pytest.raises(InvalidRequest, match="nested at most 32 deep"):
        await parse(nested(40), pb.GenerateRequest, entry)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [("[" * 10_000_000, "at most 2,000,000 values"), ('{"a":' * 99 + "1" + "}" * 99, "64 deep")],
    ids=["values", "depth"],
)
async def test_json_in_a_field_has_the_limits_of_an_http_body(rig, schema, cause):
    result = await rig.ask("grpc", tools=[{"name": "f", "parameters_json": schema}])
    assert cause in result.message


async def test_health_lists_every_service(rig):
    async with grpc.aio.insecure_channel(rig.address) as channel:
        listed = await health_pb2_grpc.HealthStub(channel).List(health_pb2.HealthListRequest())
    assert {"", "laneway.v1.InferenceService"} <= set(listed.statuses)
    serving = health_pb2.HealthCheckResponse.SERVING
    assert {each.status for each in listed.statuses.values()} == {serving}
