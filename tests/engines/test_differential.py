"""Sends seeded requests to real engines, directly and through each server, and compares replies.

`comparable` and `without_cut_calls` hold the differences that docs/api.md states.
"""

import json
from random import Random

import pytest

from laneway.client import GenerateRequest
from tests.engines.vllm import MODEL

pytestmark = [pytest.mark.engines, pytest.mark.timeout(3000)]

REQUESTS = 150
TEXTS = ["What is the capital of France?", "Count: 1, 2,", 'naïve 🙂 "q" \\ 你好\n', "Say hi."]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
VISIT = {"type": "function", "function": {"name": "visit", "parameters": CITY}}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
SHARED = [
    {"temperature": 0.9},
    {"temperature": 1.2, "top_p": 0.8},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1, "min_p": 0.1},
    {"stop": [" is", "3"]},
    {"stop": "France"},
    {"frequency_penalty": 1.5},
    {"presence_penalty": -1},
    {"logit_bias": {"504": -100}},
    {"ignore_eos": True},
]
CHAT = [
    {"logprobs": True, "top_logprobs": 2},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}},
    {"response_format": {"type": "json_object"}},
]
OWN = {
    "llamacpp": [{"repeat_penalty": 1.4}, {"typical_p": 0.5}, {"top_n_sigma": 1}],
    "vllm": [
        {"n": 2, "temperature": 1},
        {"repetition_penalty": 1.4},
        {"min_tokens": 2},
        {"return_token_ids": True},
        {"prompt_logprobs": 1},
        {"stop_token_ids": [314]},
        {"include_stop_str_in_output": True, "stop": [" of"]},
        {"skip_special_tokens": False},
        {"allowed_token_ids": [504, 314, 30]},
        {"bad_words": ["The"]},
        {"return_tokens_as_token_ids": True},
    ],
}
OWN_CHAT = {
    "llamacpp": [],
    "vllm": [
        {"logprobs": True},
        {"tools": [VISIT]},
        {"tools": [VISIT], "tool_choice": {"type": "function", "function": {"name": "visit"}}},
    ],
}
OWN_TEXT = {
    "llamacpp": [],
    "vllm": [{"echo": True}, {"logprobs": 2}, {"prompt": ["One,", "Two,"]}, {"prompt": [504, 30]}],
}


def seeded_request(seed, engine):
    random = Random(seed)
    body = {"temperature": 0, "seed": seed, "max_tokens": random.randint(2, 7)}
    if random.random() < 0.7:
        roles = random.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
        body["messages"] = [{"role": role, "content": random.choice(TEXTS)} for role in roles]
        options = CHAT + OWN_CHAT[engine]
    else:
        body["prompt"], options = random.choice(TEXTS), OWN_TEXT[engine]
    for option in random.sample(SHARED + OWN[engine] + options, random.randint(0, 3)):
        body |= option
    if random.random() < 0.4:
        body |= STREAMED
    return body


def other_way(body):
    plain = {k: v for k, v in body.items() if k not in STREAMED}
    return plain if "stream" in body else plain | STREAMED


def merge(whole, piece):
    """Joins a stream's chunks as a client would."""
    for name, value in piece.items():
        if name in ("choices", "tool_calls"):
            for each in value or ():
                merge(whole.setdefault(name, {}).setdefault(each.get("index", 0), {}), each)
        elif isinstance(value, dict):
            merge(whole.setdefault(name, {}), value)
        elif isinstance(value, list) or (
            name in ("content", "text", "arguments") and value is not None
        ):
            whole[name] = whole.get(name, value[:0]) + value
        elif value is not None:
            whole[name] = value
    return whole


def comparable(value):
    """Leaves out ids, times, null and empty fields, and counts of cached and reasoning tokens."""
    if isinstance(value, list):
        return [comparable(each) for each in value]
    if not isinstance(value, dict):
        return value
    own = ("created", "timings", "prompt_tokens_details", "completion_tokens_details")
    kept = {k: comparable(v) for k, v in value.items() if k not in (*own, "id")}
    return {k: v for k, v in kept.items() if v not in (None, "", [], {})}


def is_same(one, other):
    """Allows for rounding, which depends on the sequences that share a step in the engine."""
    if isinstance(one, float):
        return other == pytest.approx(one, abs=1e-4)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    return one == other


def without_cut_calls(reply, body):
    """Returns an engine's reply as the caller of `body` should get it, if a limit cut a call."""
    choices = reply.get("choices", {}).values()
    for choice in choices:
        is_at_limit = reply["usage"].get("completion_tokens") == body["max_tokens"] * len(choices)
        if choice["finish_reason"] == "tool_calls" and is_at_limit:
            choice["finish_reason"] = "length"
        calls = (choice.get("message") or choice.get("delta") or {}).get("tool_calls")
        if calls and choice["finish_reason"] == "length" and "stream" not in body:
            del calls[max(calls)]
    return comparable(reply)


async def by_http(session, url, body):
    route = "chat/completions" if "messages" in body else "completions"
    async with session.post(f"{url}/v1/{route}", json=body) as reply:
        text = await reply.text()
    if reply.status != 200:
        return {"status": reply.status}
    events = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
    whole = {}
    for event in events if body.get("stream") else [text]:
        merge(whole, json.loads(event))
    return comparable(whole)


def gist(reply):
    """Returns each choice's text, arguments, token ids and logprobs, and the reply's counts."""
    choices = []
    for _, choice in sorted(reply["choices"].items()):
        message, logprobs = (
            choice.get("message") or choice.get("delta") or {},
            choice.get("logprobs", {}),
        )
        calls = message.get("tool_calls", {}).values()
        choices.append(
            (
                message.get("content") or choice.get("text", ""),
                "".join(call["function"].get("arguments", "") for call in calls),
                choice.get("token_ids", []),
                [each["logprob"] for each in logprobs.get("content", ())]
                or [each or 0 for each in logprobs.get("token_logprobs", ())],
            )
        )
    return choices, reply["usage"]["prompt_tokens"], reply["usage"].get("completion_tokens", 0)


def grpc_request(body):
    """Returns None for what gRPC has no form of."""
    fields = {k: v for k, v in body.items() if not k.startswith("stream")}
    if isinstance(prompt := fields.get("prompt"), list):
        if isinstance(prompt[0], str):
            return None
        fields["prompt_token_ids"] = fields.pop("prompt")
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if prompt and "logprobs" in fields:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if "tools" in fields:
        fields["tools"] = [{"name": "visit", "parameters_json": json.dumps(CITY)}]
    if "tool_choice" in fields:
        fields["tool_choice"] = {"name": "visit"}
    if form := fields.get("response_format"):
        schema = {"schema_json": json.dumps(CITY), "name": "c"}
        fields["response_format"] = schema if "json_schema" in form else {"json_object": True}
    typed = {k: fields.pop(k) for k in GenerateRequest.DESCRIPTOR.fields_by_name if k in fields}
    return GenerateRequest(**typed, extra_parameters=fields)


async def by_grpc(client, request, streams):
    if streams:
        responses = [each async for each in client.generate(request)]
        pieces, finish = [each.delta for each in responses], responses[-1].finish
    else:
        reply = await client.generate_unary(request)
        pieces, finish = reply.choices, reply.finish
    choices = [
        (
            "".join(each.text for each in own),
            "".join(call.arguments_json for each in own for call in each.tool_calls),
            [token for each in own for token in each.token_ids],
            [entry.logprob for each in own for entry in each.logprobs],
        )
        for choice in finish.choices
        for own in [[each for each in pieces if each.index == choice.index]]
    ]
    return choices, finish.usage.prompt_tokens, finish.usage.completion_tokens


async def by_agent_apis(rig, body):
    """Returns the text from the Responses and Messages APIs, for what they have of a request."""
    shared = {k: body[k] for k in ("model", "temperature")}
    answers = []
    for route, fields in {
        "responses": {"input": body["messages"], "max_output_tokens": body["max_tokens"]},
        "messages": {"messages": body["messages"], "max_tokens": body["max_tokens"]},
    }.items():
        async with rig.session.post(f"{rig.url}/v1/{route}", json=shared | fields) as reply:
            answer = await reply.json()
        parts = answer["output"][0]["content"] if route == "responses" else answer["content"]
        answers.append("".join(part["text"] for part in parts))
    return answers


@pytest.fixture(params=["vllm", "llamacpp"])
def engine(request):
    if request.param == "vllm":
        return "vllm", request.getfixturevalue("exact_vllm"), MODEL
    return "llamacpp", request.getfixturevalue("llama_url"), "smol"


async def test_every_server_answers_as_the_engine_does(serve, engine):
    adapter, url, model = engine
    rig, differences = await serve({"name": "a", "adapter": adapter, "url": url}), []
    served = by_other_way = 0
    for seed in range(REQUESTS):
        body = seeded_request(seed, adapter) | {"model": model}
        direct = without_cut_calls(await by_http(rig.session, url, body), body)
        pairs = [(direct, await by_http(rig.session, rig.url, body))]
        if not is_same(*pairs[0]):
            # The gateway streams from an engine whenever it can, and only then.
            by_other_way += 1
            direct = without_cut_calls(await by_http(rig.session, url, other_way(body)), body)
            pairs = [(gist(direct), gist(pairs[0][1]))]
        if "choices" in direct:
            served += 1
            if request := grpc_request(body):
                pairs.append((gist(direct), await by_grpc(rig.grpc, request, "stream" in body)))
            plain = {"model", "temperature", "seed", "max_tokens", "messages"}
            if body.keys() == plain and not body["temperature"]:
                pairs.append(([gist(direct)[0][0][0]] * 2, await by_agent_apis(rig, body)))
        differences += [(body, *pair) for pair in pairs if not is_same(*pair)]
    for each in differences:
        print(json.dumps(each))
    assert not differences
    print(f"{served} served; {by_other_way} compared with the engine's other way of replying")
    assert served > 0.8 * REQUESTS > 8 * by_other_way
