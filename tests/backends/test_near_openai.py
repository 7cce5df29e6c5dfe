"""Servers that are nearly OpenAI's, and vendors' own habits."""

import gzip
import time
from email.utils import formatdate

import pytest

from laneway.adapter import BackendError, ContextTooLong, InvalidRequest, Overloaded
from tests.backends.calls import Kept, chat, embedding
from tests.support.backend import Answer, delta, ending, failure, whole, words
from tests.support.rig import HI


async def answer(adapter, request=None):
    await adapter.generate(request or chat(), kept := Kept())
    return kept.output


@pytest.mark.parametrize(("page", "names"), [(b'[{"id": "m"}]', ["m"]), (b'{"data": null}', [])])
async def test_a_model_list_may_be_bare_or_null(adapter, backend, page, names):
    backend.pages["/v1/models"] = Answer([page])
    assert list((await adapter("openai").probe()).models) == names


async def test_a_gzipped_stream_is_read(adapter, backend):
    packed = gzip.compress(b"".join(words("a", "b")))
    backend.answer(Answer([packed[:30], 0.01, packed[30:]], 200, {"content-encoding": "gzip"}))
    assert (await answer(adapter("openai"))).text == "ab"


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("stream_options", "Extra inputs are not permitted: stream_options"),
        ("max_tokens", "Unsupported parameter. Use 'max_completion_tokens' instead."),
    ],
)
async def test_a_strict_servers_refusal_is_met_once(adapter, backend, field, refusal):
    backend.default = lambda body: failure(400, refusal) if field in body else words("a")
    strict = adapter("openai")
    assert [(await answer(strict, chat(max_tokens=5))).text for _ in range(2)] == ["a", "a"]
    assert [field in seen.body for seen in backend.seen] == [True, False, False]


async def test_a_refusal_that_no_other_form_cures_teaches_nothing(adapter, backend):
    backend.answer(*[failure(400, "no stream_options")] * 2)
    strict = adapter("openai")
    with pytest.raises(InvalidRequest):
        await answer(strict)
    await answer(strict)
    assert "stream_options" in backend.seen[-1].body


async def test_a_server_without_base64_gives_floats(adapter, backend):
    vectors = whole(data=[{"index": 0, "embedding": [1.0]}])
    backend.default = lambda body: failure(400, "base64?") if "encoding_format" in body else vectors
    assert len((await adapter("openai").embed(embedding(["a"]), Kept())).vectors) == 1


@pytest.mark.parametrize(
    ("base", "path", "header"),
    [
        (
            "/openai/deployments/d?api-version=1",
            "/openai/deployments/d/chat/completions?api-version=1",
            "api-key",
        ),
        ("/openai/v1/", "/openai/v1/chat/completions", "api-key"),
        (
            "/serving-endpoints/chat/completions",
            "/serving-endpoints/chat/completions",
            "authorization",
        ),
        ("/api", "/api/chat/completions", "authorization"),
    ],
)
async def test_a_url_may_be_azures_or_have_no_version(
    adapter, backend, monkeypatch, base, path, header
):
    monkeypatch.setenv("KEY", "secret")
    backend.pages["/api/v1/chat/completions"] = failure(404)
    await answer(adapter("openai", url=backend.url + base, api_key_env="KEY"))
    assert backend.seen[-1].path == path
    assert backend.seen[-1].headers[header].endswith("secret")


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([(0, None, "f", "{}"), (0, None, "g", "{}")], ["f{}", "g{}"]),
        ([(0, "a", "f", '{"x":1}'), (1, "a", "f", '{"x":1}')], ['f{"x":1}']),
        ([(0, "a", "f", "")], ["f{}"]),
        ([(0, "a", "f", '{"s":"${a}'), (0, "a", "f", '{b}"}')], ['f{"s":"${a}{b}"}']),
        ([(None, None, "f", {"x": 1})], ['f{"x":1}']),
    ],
)
async def test_tool_calls_come_out_whole_and_once(adapter, backend, pieces, expected):
    calls = [
        {"index": n, "id": i, "function": {"name": f, "arguments": a}} for n, i, f, a in pieces
    ]
    backend.answer([*(delta(tool_calls=[call]) for call in calls), *ending("tool_calls")])
    calls = (await answer(adapter("openai"))).tool_calls
    assert [call.name + call.arguments for call in calls if call.id] == expected


@pytest.mark.parametrize(
    ("name", "refusal", "kind"),
    [
        ("openai", failure(400, "prompt is too long: 9 > 8"), ContextTooLong),
        ("openai", failure(400, "Input tokens exceed the limit"), ContextTooLong),
        ("sglang", failure(400, "max_completion_tokens is too large: 9"), ContextTooLong),
        ("openai", failure(429, code="insufficient_quota"), BackendError),
        ("openai", failure(429, type="insufficient_quota", code="other"), BackendError),
        ("openai", failure(400, "The input token count (9) exceeds the maximum"), ContextTooLong),
        ("openai", failure(503, "server busy, please try again"), Overloaded),
        ("vllm", failure(503, "The engine has faulted. Please try again later"), BackendError),
        ("llamacpp", failure(500, "Failed to load image or audio file"), InvalidRequest),
    ],
)
async def test_an_error_is_read_for_what_it_means(adapter, backend, name, refusal, kind):
    backend.default = refusal
    with pytest.raises(kind):
        await answer(adapter(name))


@pytest.mark.parametrize(
    ("name", "value", "seconds"),
    [("retry-after", 31536000, 3600), ("retry-after-ms", 30_000, 30), ("retry-after", None, 100)],
)
async def test_a_wait_is_read_in_any_form_and_is_an_hour_at_most(
    adapter, backend, name, value, seconds
):
    backend.answer(
        failure(429, headers={name: value or formatdate(time.time() + 100, usegmt=True)})
    )
    with pytest.raises(Overloaded) as raised:
        await answer(adapter("openai"))
    assert raised.value.retry_after_s == pytest.approx(seconds, abs=10)


@pytest.mark.parametrize(
    ("name", "key"), [("llamacpp", "reasoning_content"), ("vllm", "reasoning")]
)
async def test_earlier_reasoning_goes_back_under_the_name_that_is_read(adapter, name, key):
    history = [*HI, {"role": "assistant", "content": "a", "reasoning": "hm"}, *HI]
    assert adapter(name).body(chat(history))["messages"][1][key] == "hm"


async def test_values_are_put_in_each_vendors_terms(adapter):
    assert adapter("sglang").body(chat(parameters={"top_k": 0}))["top_k"] == -1
    assert adapter("groq").body(chat(model="qwen/qwen3-32b"))["reasoning_format"] == "parsed"
    assert adapter("vllm", hardware="tpu").capabilities("m").missing(frozenset({"bad_words"}))


async def test_a_server_that_forbids_earlier_reasoning_is_sent_none(adapter, backend):
    refusal = failure(422, "extra_forbidden at messages.1.assistant.reasoning")
    backend.default = lambda body: refusal if "reasoning" in body["messages"][1] else words("a")
    history = [*HI, {"role": "assistant", "content": "a", "reasoning": "hm"}, *HI]
    assert (await answer(adapter("openai"), chat(history))).text == "a"


@pytest.mark.parametrize(("name", "later"), [("vllm", "developer"), ("llamacpp", "system")])
async def test_the_opening_instructions_become_one_system_message(adapter, name, later):
    history = [
        {"role": role, "content": role} for role in ("system", "developer", "user", "developer")
    ]
    first, _, last = adapter(name).body(chat(history))["messages"]
    assert (first, last["role"]) == ({"role": "system", "content": "system\n\ndeveloper"}, later)


async def test_a_label_on_every_delta_is_not_joined_as_text(adapter, backend):
    backend.answer([delta(reasoning="a", channel="analysis", refusal="no")] * 2 + ending())
    assert (await answer(adapter("openai"))).extras.message == {
        "channel": "analysis",
        "refusal": "nono",
    }


async def test_like_calls_in_a_whole_reply_stay_apart(adapter, backend):
    message = {"tool_calls": [{"function": {"name": "f"}}] * 2}
    backend.answer(whole(choices=[{"message": message, "finish_reason": "tool_calls"}]))
    assert len((await answer(adapter("openai"))).tool_calls) == 2


async def test_unknown_fields_of_embeddings_are_carried(adapter, backend):
    backend.answer(whole(data=[{"embedding": [1.0]}], provider="x", usage={"cost": 2}))
    extras = (await adapter("openai").embed(embedding(["a"]), Kept())).extras
    assert (extras.reply, extras.usage) == ({"provider": "x"}, {"cost": 2})
