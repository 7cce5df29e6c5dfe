"""End to end: real vLLM, launched by the gateway, beside llama-server and the embedded engine.

The model `smol` is on vLLM alone, and `both` is on llama-server too.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from laneway.adapter.conformance import check_adapter
from laneway.client import Client, GenerateRequest, LanewayError
from laneway_backends.vllm import VllmAdapter
from tests.engines.vllm import MODEL, launch_of
from tests.support.process import get, serving, wait_for
from tests.support.prometheus import prometheus

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
#: Room for a whole call, whose tags the model spells out. A call that is cut short is left out.
CALL_TOKENS = 100
RESULT = "It is Paris."
#: vLLM holds the arguments to it only if the tool is `strict`.
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def stack(tmp_path_factory, llama_url):
    folder = tmp_path_factory.mktemp("vllm")
    launch = launch_of("--enable-auto-tool-choice", "--tool-call-parser=hermes")
    backends = [
        {
            "name": "vllm",
            "adapter": "vllm",
            "launch": launch,
            "models": {"smol": MODEL, "both": MODEL},
        },
        {"name": "llama", "adapter": "llamacpp", "url": llama_url, "models": {"both": "smol"}},
        {"name": "embedded", "adapter": "local", "models": {"tiny": MODEL}},
    ]
    classes = {"interactive": {"prefer": ["vllm"], "spill": ["owned"], "ttft": "60s", "tpot": "5s"}}
    with (
        serving(folder, *backends, ready_s=600, classes=classes) as (gateway, listen),
        prometheus(folder, listen["admin"]) as query,
    ):
        wait_for(lambda: len(query("laneway_backend_up == 1")) == 3, 600)
        children = psutil.Process(gateway.pid).children(recursive=True)
        yield listen, query, children
    assert psutil.wait_procs(children, timeout=5)[1] == []


@pytest.fixture
def client(stack):
    with Client(stack[0]["grpc"]) as client:
        yield client


@pytest.fixture
def sdk(stack):
    with openai.OpenAI(base_url=f"http://{stack[0]['http']}/v1", api_key="-", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
def vllm_url(stack):
    command = next(c.cmdline() for c in stack[2] if "--port" in c.cmdline())
    return f"http://127.0.0.1:{command[command.index('--port') + 1]}"


@pytest.fixture
def engine_metric(vllm_url):
    def read(name):
        families = text_string_to_metric_families(get(f"{vllm_url}/metrics"))
        return sum(s.value for f in families for s in f.samples if s.name == f"vllm:{name}")

    return read


@pytest.fixture
def tokens_with_result(vllm_url):
    """vLLM's own count of a loop's last prompt. The model is too small to quote a tool's result."""
    call = {"id": "a", "type": "function", "function": {"name": "visit", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": RESULT}
    messages = [*CAPITAL, {"role": "assistant", "tool_calls": [call]}, result]
    with openai.OpenAI(base_url=f"{vllm_url}/v1", api_key="-") as engine:
        reply = engine.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    return reply.usage.prompt_tokens


def request(**fields):
    return GenerateRequest(**{"model": "smol", "messages": CAPITAL, "temperature": 0} | fields)


def test_vllm_and_the_embedded_engine_agree_and_prometheus_has_the_ttft(client, stack):
    replies = [list(client.generate(request(model=model))) for model in ("smol", "tiny")]
    for reply in replies:
        assert "".join(r.delta.text for r in reply) == "The capital of France is Paris."
    assert replies[0][-1].finish.usage == replies[1][-1].finish.usage
    buckets = 'laneway_time_to_first_token_seconds_bucket{backend="vllm",class="interactive"}'
    (median,) = wait_for(lambda: stack[1](f"histogram_quantile(0.5, {buckets})"))
    assert float(median["value"][1]) > 0


def test_the_sdk_gets_chat_completions_choices_and_logprobs(sdk):
    options = {"model": "smol", "temperature": 0, "max_tokens": 12}
    chat = sdk.chat.completions.create(messages=CAPITAL, logprobs=True, top_logprobs=2, **options)
    assert "Paris" in chat.choices[0].message.content
    assert len(chat.choices[0].logprobs.content[0].top_logprobs) == 2
    text = sdk.completions.create(prompt=["France's capital is", "1, 2,"], logprobs=1, **options)
    assert ["Paris" in text.choices[0].text, text.choices[1].text[:2]] == [True, " 3"]
    assert "".join(text.choices[1].logprobs.tokens) == text.choices[1].text
    two = sdk.chat.completions.create(model="smol", messages=CAPITAL, n=2, max_tokens=4)
    assert [choice.index for choice in two.choices] == [0, 1]


def test_a_parameter_that_only_vllm_knows_takes_effect(client):
    reply = client.generate_unary(request(max_tokens=20, extra_parameters={"ignore_eos": True}))
    assert (reply.finish.reason, reply.finish.usage.completion_tokens) == ("length", 20)


def test_a_schema_and_a_forced_tool_are_obeyed(client):
    city = {"city": {"enum": ["Paris", "Rome"]}}
    schema = {"type": "object", "properties": city, "required": ["city"]}
    schema = json.dumps(schema | {"additionalProperties": False})
    reply = client.generate_unary(request(response_format={"schema_json": schema}, max_tokens=60))
    assert json.loads(reply.choices[0].text)["city"] in ("Paris", "Rome")
    tools = [{"name": "visit", "parameters_json": schema, "strict": True}]
    reply = client.generate_unary(
        request(tools=tools, tool_choice={"name": "visit"}, max_tokens=60)
    )
    (call,) = reply.choices[0].tool_calls
    assert (call.name, list(json.loads(call.arguments_json))) == ("visit", ["city"])


def test_an_overlong_prompt_gets_the_engines_cause(client):
    with pytest.raises(LanewayError, match=r"INVALID_ARGUMENT.*2048"):
        client.generate_unary(request(messages=[{"role": "user", "content": "word " * 3000}]))


def test_cancelling_reaches_the_engine(client, engine_metric):
    before = engine_metric("generation_tokens_total")
    stream = client.generate(request(max_tokens=1900, extra_parameters={"ignore_eos": True}))
    next(stream)
    assert wait_for(lambda: engine_metric("num_requests_running") == 1)
    stream.close()
    assert wait_for(lambda: engine_metric("num_requests_running") == 0)
    assert engine_metric("generation_tokens_total") - before < 500


async def test_the_adapter_conforms(vllm_url):
    # This model cannot embed, and is too small to end a tool call's JSON reliably.
    settings = {"url": vllm_url, "lacks": ["embeddings", "tools"]}
    assert "continuation" in await check_adapter(VllmAdapter, settings, MODEL, timeout_s=200)


def test_a_chat_with_hints_for_other_vendors_is_served(sdk):
    hints = {"store": True, "metadata": {"a": "b"}, "user": "u", "service_tier": "flex"}
    reply = sdk.chat.completions.create(model="smol", messages=CAPITAL, temperature=0, **hints)
    assert reply.choices[0].message.content == "The capital of France is Paris."


def test_bulk_replies_whose_tokens_come_in_groups_are_whole(sdk):
    def ask(latency_class):
        story = [{"role": "user", "content": "Count from 1 to 30."}]
        reply = sdk.chat.completions.create(
            model="smol",
            messages=story,
            temperature=0,
            max_tokens=45,
            logprobs=True,
            extra_headers={"x-laneway-class": latency_class},
        )
        (choice,) = reply.choices
        return choice.message.content, len(choice.logprobs.content), reply.usage.completion_tokens

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(ask, ["batch"] * 8)) == {ask("standard")}


def test_a_reply_that_vllm_ends_for_repeating_itself_is_cut_short(sdk):
    detection = {"max_pattern_size": 1, "min_pattern_size": 1, "min_count": 3}
    own = {"allowed_token_ids": [504], "repetition_detection": detection}
    reply = sdk.chat.completions.create(model="smol", messages=CAPITAL, extra_body=own)
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.native_finish_reason) == ("length", "repetition")


def test_a_tool_loop_runs_on_the_chat_api(sdk, tokens_with_result):
    asked = {"model": "smol", "temperature": 0, "max_tokens": CALL_TOKENS}
    tool = {"type": "function", "function": {"name": "visit", "parameters": CITY, "strict": True}}
    forced = {"type": "function", "function": {"name": "visit"}}
    first = sdk.chat.completions.create(messages=CAPITAL, tools=[tool], tool_choice=forced, **asked)
    (call,) = (message := first.choices[0].message).tool_calls
    assert (call.function.name, json.loads(call.function.arguments).keys()) == ("visit", {"city"})
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    last = sdk.chat.completions.create(
        messages=[*CAPITAL, message, result], **asked | {"max_tokens": 4}
    )
    assert last.choices[0].message.content
    assert last.usage.prompt_tokens == tokens_with_result


def test_a_tool_loop_runs_on_the_responses_api(sdk, tokens_with_result):
    asked = {"model": "smol", "temperature": 0, "max_output_tokens": CALL_TOKENS}
    tool = {"type": "function", "name": "visit"}
    with sdk.responses.stream(
        input=CAPITAL,
        tools=[tool | {"parameters": CITY, "strict": True}],
        tool_choice=tool,
        **asked,
    ) as stream:
        (call,) = (first := stream.get_final_response()).output
    assert (call.name, json.loads(call.arguments).keys()) == ("visit", {"city"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    last = sdk.responses.create(
        input=[result], previous_response_id=first.id, **asked | {"max_output_tokens": 4}
    )
    assert last.output_text
    assert last.usage.input_tokens == tokens_with_result > first.usage.input_tokens


def test_a_tool_loop_runs_on_the_messages_api_and_its_count_is_exact(stack, tokens_with_result):
    tools, forced = (
        [{"name": "visit", "input_schema": CITY, "strict": True}],
        {"type": "tool", "name": "visit"},
    )
    with anthropic.Anthropic(base_url=f"http://{stack[0]['http']}", api_key="-") as sdk:
        asked = {"model": "smol", "messages": CAPITAL, "tools": tools}
        with sdk.messages.stream(max_tokens=32_000, tool_choice=forced, **asked) as stream:
            (use,) = (first := stream.get_final_message()).content
        assert (first.stop_reason, use.input.keys()) == ("tool_use", {"city"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULT}
        history = [
            *CAPITAL,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ]
        for model in ("smol", "both", "tiny"):
            last = sdk.messages.create(model=model, messages=history, max_tokens=8)
            counted = sdk.messages.count_tokens(model=model, messages=history).input_tokens
            assert counted == last.usage.input_tokens + last.usage.cache_read_input_tokens
            if model == "smol":
                assert last.content
                assert counted == tokens_with_result
        with pytest.raises(
            anthropic.BadRequestError, match=r"prompt is too long: .* > 2048 maximum"
        ):
            sdk.messages.create(model="smol", messages=CAPITAL * 400, max_tokens=8)


def test_a_reply_goes_on_on_llama_server_when_vllm_is_killed(client, stack):
    """It must come last, since it leaves vLLM restarting."""
    story = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
    stream = client.generate(request(model="both", messages=story, max_tokens=120))
    responses, before = [], ""
    while len(before) < 60:
        responses.append(next(stream))
        before += responses[-1].delta.text
    assert responses[0].route.backend == "vllm"
    for process in stack[2]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "reaper.py" not in " ".join(process.cmdline()):  # That one is Laneway's.
                process.kill()
    responses += stream

    routes = [n for n, response in enumerate(responses) if response.route.backend]
    assert [responses[n].route.backend for n in routes] == ["vllm", "llama"]
    assert "".join(response.delta.text for response in responses[routes[1] :]).strip()
    assert "".join(response.delta.text for response in responses).count(before) == 1
    finish = responses[-1].finish
    assert finish.reason in ("stop", "length")
    assert finish.usage.completion_tokens <= 120
