"""What each server is sent, and what is made of its habits."""

import json

import pytest

from laneway.adapter import BackendError, InvalidRequest, Load, Overloaded, RateLimit
from tests.backends.calls import Kept, chat
from tests.support.backend import Answer, event, failure, words
from tests.support.rig import HI

FLAGS = {"continue_final_message": True, "add_generation_prompt": False}


def page(**fields):
    return Answer([json.dumps(fields).encode()])


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("name", "model", "honoured", "refused"),
    [
        ("groq", "openai/gpt-oss-20b", "json_schema reasoning_effort", "continue images n"),
        ("groq", "llama-3.3-70b-versatile", "continue tools", "json_schema embeddings logprobs"),
        ("groq", "meta-llama/llama-4-scout-17b-16e-instruct", "images", "reasoning_effort"),
        ("cerebras", "gpt-oss-120b", "logprobs presence_penalty", "continue images embeddings"),
        ("cerebras", "gemma-4-31b", "images prompt", "more_than_4_stops top_k"),
        ("sambanova", "gpt-oss-120b", "top_k", "continue presence_penalty repetition_penalty"),
        ("sambanova", "DeepSeek-V3.1", "tools seed", "repetition_penalty embeddings"),
        ("sambanova", "E5-Mistral-7B-Instruct", "embeddings", "token_inputs dimensions"),
        ("openai", "m", "embeddings anything", "continue kv_transfer_params"),
        ("vllm", "m", "continue embeddings", "kv_transfer_params prompt_embeds"),
        ("sglang", "m", "continue n dimensions", "bootstrap_host lora_path input_ids rid"),
        ("llamacpp", "m", "continue embeddings", "n_predict n_cmpl id_slot lora n dimensions"),
    ],
)
async def test_capabilities_follow_the_model(adapter, name, model, honoured, refused):
    asked = frozenset(f"{honoured} {refused}".split())
    assert adapter(name).capabilities(model).missing(asked) == set(refused.split())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("vllm", FLAGS),
        ("llamacpp", FLAGS),
        ("sglang", {"continue_final_message": True}),
        ("groq", {}),
    ],
)
async def test_a_reply_so_far_is_the_last_message(adapter, name, flags):
    body = adapter(name).body(chat(reply_so_far="Once"))
    assert body["messages"] == [*HI, assistant("Once")]
    assert {key: body[key] for key in FLAGS if key in body} == flags
    assert FLAGS.keys().isdisjoint(adapter(name).body(chat()))


@pytest.mark.parametrize(
    ("name", "parameters", "ending"),
    [
        ("groq", {}, ["Once upon"]),
        ("llamacpp", {}, ["Once upon"]),
        ("vllm", FLAGS, ["Once upon"]),
        ("vllm", {}, ["Once", " upon"]),
    ],
)
async def test_a_callers_own_prefill_is_joined_to_it(adapter, name, parameters, ending):
    request = chat([*HI, assistant("Once")], parameters, reply_so_far=" upon")
    assert adapter(name).body(request)["messages"] == [*HI, *map(assistant, ending)]


@pytest.mark.parametrize(("name", "sent"), [("vllm", -100), ("sglang", 100)])
async def test_priority_is_sent_only_if_enabled_and_the_engines_way_up(adapter, name, sent):
    assert "priority" not in adapter(name).body(chat(priority=100))
    assert adapter(name, send_priority=True).body(chat(priority=100))["priority"] == sent


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("vllm", failure(503, "The engine is currently busy"), Overloaded),
        ("vllm", failure(503, "Request failed; please retry"), BackendError),
        ("vllm", Answer([b'{"detail": "Not Found"}'], 404), InvalidRequest),
        (
            "sglang",
            [event(error={"message": "The request queue is full.", "code": 503})],
            Overloaded,
        ),
        ("llamacpp", failure(503, "Loading model"), BackendError),
        ("llamacpp", failure(500, "input (901 tokens) is too large to process"), InvalidRequest),
        ("llamacpp", failure(501, "This server does not support embeddings"), InvalidRequest),
        ("groq", failure(498), Overloaded),
        ("groq", failure(413, code="rate_limit_exceeded"), Overloaded),
        ("groq", failure(503), BackendError),
        (
            "cerebras",
            Answer([b'{"message": "too long", "param": "messages"}'], 400),
            InvalidRequest,
        ),
        ("cerebras", Answer([b'{"message": "pay"}'], 402), BackendError),
        ("sambanova", failure(504), Overloaded),
        ("sambanova", failure(410), BackendError),
        ("openai", failure(504), BackendError),
    ],
)
async def test_an_overridden_status_means_what_its_server_means(
    adapter, backend, name, answer, expected
):
    backend.answer(answer)
    with pytest.raises(expected):
        await adapter(name).generate(chat(), Kept())


async def test_a_lora_adapter_has_its_parents_context(adapter, backend):
    lora = {"id": "tuned", "parent": "base", "max_model_len": None}
    backend.pages["/v1/models"] = page(data=[lora, {"id": "base", "max_model_len": 4096}])
    assert (await adapter("vllm").probe()).models == {"base": 4096, "tuned": 4096}


@pytest.mark.parametrize(
    ("labels", "tokens"),
    [
        ('block_size="16",num_gpu_blocks="100"', 800),  # It is the sum over both ranks.
        ('block_size="16",num_gpu_blocks="100",kv_cache_size_tokens="3000"', 3000),
        ('block_size="16",num_gpu_blocks="None",kv_cache_size_tokens="None"', None),
    ],
)
async def test_vllm_tells_the_size_of_its_kv_cache(adapter, backend, labels, tokens):
    ranks = [f'vllm:cache_config_info{{{labels},engine="{rank}"}} 1.0' for rank in (0, 1)]
    backend.pages["/metrics"] = Answer(
        ["\n".join([*ranks, "vllm:num_requests_running 0"]).encode()]
    )
    assert [each.kv_tokens for each in (await adapter("vllm").probe()).ranks] == [tokens] * 2


async def test_sglangs_counts_by_priority_are_not_added_to_their_total(adapter, backend):
    metrics = """
sglang:num_running_reqs{priority=""} 3
sglang:num_running_reqs{priority="0"} 3
sglang:num_queue_reqs{priority=""} 2
sglang:token_usage{priority=""} 0.5
"""
    backend.pages["/metrics"] = Answer([metrics.encode()])
    assert (await adapter("sglang").probe()).load == Load(3, 2, 0.5)
    backend.pages["/ready"] = failure(503)
    with pytest.raises(BackendError, match="health check"):
        await adapter("sglang").probe()


async def test_llamacpp_tells_its_slots_and_what_its_model_can_do(adapter, backend):
    backend.pages["/props"] = page(
        total_slots=4, modalities={"vision": True}, chat_template_caps={"supports_tools": False}
    )
    llama = adapter("llamacpp")
    assert (await llama.probe()).slots == 4
    asked = frozenset({"images", "audio", "tools"})
    assert llama.capabilities("m").missing(asked) == {"audio", "tools"}


async def test_llamacpp_gets_its_own_spelling(adapter):
    tools = [{"type": "function", "function": {"name": name}} for name in "fg"]
    given = {"tools": tools, "tool_choice": tools[1], "repetition_penalty": 1.2, "top_k": -1}
    body = adapter("llamacpp").body(chat(HI, given))
    assert (body["tools"], body["tool_choice"]) == (tools[1:], "required")
    assert (body["repeat_penalty"], body["top_k"]) == (1.2, 0)
    with pytest.raises(InvalidRequest, match="one of the tools"):
        adapter("llamacpp").body(chat(HI, given | {"tool_choice": {"type": "allowed_tools"}}))


async def test_cerebras_is_not_asked_to_stream_in_json_mode(adapter):
    body = adapter("cerebras").body(chat(HI, {"response_format": {"type": "json_object"}}))
    assert (body["stream"], "stream_options" in body) == (False, False)


async def test_sambanova_gets_its_own_history_and_counts_requests_by_the_minute(adapter, backend):
    headers = {"x-ratelimit-limit-requests": 60, "x-ratelimit-remaining-requests": 59}
    backend.answer(Answer([event(choices=[{"index": None}]), *words("a")], headers=headers))
    call = {"role": "assistant", "tool_calls": [{"id": "1"}]}
    request = chat([{"role": "developer", "content": "x"}, call])
    await adapter("sambanova").generate(request, kept := Kept())
    assert backend.seen[0].body["messages"] == [
        {"role": "system", "content": "x"},
        call | {"content": None},
    ]
    assert kept.limits == [RateLimit("requests", 60, 60, 59)]
