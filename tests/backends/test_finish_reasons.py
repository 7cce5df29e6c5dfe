"""Each finish reason that a vendor sends gets its true meaning."""

import pytest

from laneway.adapter import BackendError, BadReply, ContextTooLong
from tests.backends.calls import Kept, chat, read_reply
from tests.support.backend import delta, ending, tool_piece, words
from tests.support.rig import HI

TEXT, CALL = delta(content="a"), tool_piece(0, "{}", "f")


@pytest.mark.parametrize(
    ("given", "meaning"),
    [
        (word, meaning)
        for meaning, words in {
            "stop": "eos eos_token end_turn stop_sequence STOP COMPLETE never_seen",
            "length": "max_tokens MAX_TOKENS model_length model_context_window_exceeded repetition",
            "tool_calls": "tool_use function_call TOOL_CALL",
            "content_filter": "sensitive SAFETY RECITATION refusal guardrail_intervened"
            " ERROR_TOXIC content_filter:PROHIBITED_CONTENT",
        }.items()
        for word in words.split()
    ],
)
def test_a_vendors_reason_is_translated_and_kept_beside(given, meaning):
    finish = read_reply([TEXT, delta(given)])[1]
    assert finish.reasons == [meaning]
    assert finish.extras[0].choice == {"native_finish_reason": given}


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([delta("network_error")], BackendError),
        ([TEXT, delta("ERROR")], BackendError),
        ([TEXT, delta("insufficient_system_resource")], BackendError),
        ([TEXT, delta("abort")], BadReply),
        ([delta("MALFORMED_FUNCTION_CALL")], BadReply),
        ([delta("function_call_filter: MALFORMED_FUNCTION_CALL")], BadReply),
        ([TEXT, delta("upstream_error")], BadReply),
        ([delta("never_seen")], BadReply),
        ([delta("model_context_window_exceeded")], ContextTooLong),
        ([delta("", content="a"), delta("null", content="b")], BackendError),
    ],
)
def test_a_failure_is_no_finish(events, kind):
    with pytest.raises(kind) as raised:
        read_reply(events)
    assert raised.type is kind


@pytest.mark.parametrize(
    ("events", "meaning"),
    [
        ([CALL, delta("stop")], "tool_calls"),
        ([CALL, delta("eos")], "tool_calls"),
        ([CALL, delta("tool_calls"), delta("stop")], "tool_calls"),
        ([delta("stop"), CALL], "tool_calls"),
        ([CALL, delta("length")], "length"),
        ([CALL, delta("length"), delta("stop")], "length"),
        ([CALL, delta("length"), delta("tool_calls")], "length"),
        ([CALL, delta("tool_calls"), delta("length")], "length"),
        ([CALL, delta("content_filter"), delta("tool_calls")], "content_filter"),
        ([TEXT, delta("content_filter"), delta("stop")], "content_filter"),
        ([delta("null", content="a"), delta("stop")], "stop"),
    ],
)
def test_stop_does_not_hide_what_else_happened(events, meaning):
    finish = read_reply(events)[1]
    assert finish.reasons == [meaning]


async def test_a_tool_forced_by_name_ends_as_the_backend_ends_it(adapter, backend):
    tool = {"type": "function", "function": {"name": "f"}}
    backend.answer([CALL, *ending("stop")])
    request = chat(HI, {"tools": [tool], "tool_choice": tool})
    assert (await adapter("vllm").generate(request, Kept())).reasons == ["stop"]


async def test_an_empty_reply_that_ends_in_an_error_is_tried_again(rig, backend):
    backend.answer(ending("network_error"), words("again"))
    assert (await rig.ask("http", latency_class="batch")).text == "again"
