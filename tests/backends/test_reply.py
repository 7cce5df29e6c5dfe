"""The reading of a streamed reply, with no sockets."""

import json
from unittest.mock import ANY

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laneway.adapter import BackendError, InvalidRequest, Overloaded, ToolCall, Usage
from laneway_backends.wire.reply import ReplyReader
from laneway_backends.wire.sse import MAX_EVENT_BYTES
from tests.backends.calls import Kept, read_reply
from tests.support.backend import DONE, delta, event, failure, words

TEXT = "naïve \u2028\u0085 🙂"
COUNTS = {"prompt_tokens": 5, "completion_tokens": 2}


@given(st.data(), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sampled_from([b"data: ", b"data:"]))
def test_any_cuts_line_ends_and_comments_give_the_same_reply(data, newline, prefix):
    stream = b"\xef\xbb\xbf" + b": ping\n\n".join(words(*TEXT))
    stream = stream.replace(b"\n", newline).replace(b"data: ", prefix)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=40)))
    output, finish = read_reply(stream[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    assert (output.text, finish.reasons) == (TEXT, ["stop"])


def test_a_reply_fed_byte_by_byte_is_whole():
    assert read_reply(bytes([byte]) for byte in b"".join(words(TEXT)))[0].text == TEXT


def test_text_on_the_finish_chunk_counts_and_done_is_not_needed():
    output, finish = read_reply([delta("length", content="end")])
    assert (output.text, finish.reasons, finish.usage) == ("end", ["length"], None)


@pytest.mark.parametrize(
    "events",
    [
        [event(x_groq={"usage": COUNTS})],
        [event(usage={}), event(usage=COUNTS)],
        [event(x_groq={"usage": COUNTS}, usage=COUNTS), event(choices=None, usage=COUNTS)],
    ],
)
def test_usage_is_reported_once_wherever_it_comes(events):
    assert read_reply([delta("stop"), *events])[1].usage == Usage(5, 2)


@pytest.mark.parametrize(
    ("pieces", "ids"),
    [
        ([(None, "a", "f", "{"), (None, "b", "f", "[]"), (None, "a", "f", "}")], "ab"),
        ([(0, "a", "f", "{}"), (0, "b", "f", "["), (0, None, None, "]")], "ab"),
        ([(0, "a", None, "{"), (0, "a", "f", "}"), (1, "a", "f", "[]")], ["a", ANY]),
    ],
)
def test_tool_calls_are_told_apart_however_they_are_numbered(pieces, ids):
    events = [
        delta(tool_calls=[{"index": i, "id": id_, "function": {"name": name, "arguments": text}}])
        for i, id_, name, text in pieces
    ]
    output, _ = read_reply([*events, delta("tool_calls")])
    assert output.tool_calls == [ToolCall(0, ids[0], "f", "{}"), ToolCall(1, ids[1], "f", "[]")]
    assert len({call.id for call in output.tool_calls}) == 2


def test_logprobs_with_no_text_wait_for_the_first_token():
    kept = Kept()
    reader = ReplyReader(kept, 1)
    reader.body(event(choices=[{"delta": {}, "logprobs": {"content": [{"token": "<"}]}}]))
    assert kept.received == []
    reader.body(delta(content="a"))
    assert [(len(piece.logprobs), piece.text) for piece in kept.received] == [(1, ""), (0, "a")]


def test_a_reply_that_is_not_streamed_is_read_too():
    body = {"choices": [{"message": {"content": "{}"}, "finish_reason": "stop"}], "usage": COUNTS}
    output, finish = read_reply(
        [json.dumps(body).encode()], headers={"content-type": "application/json"}
    )
    assert (output.text, finish.usage) == ("{}", Usage(5, 2))


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([delta(content="a"), DONE], BackendError),
        ([delta("abort")], BackendError),
        ([delta("stop", index=1)], BackendError),
        ([b"data: {nonsense\n\n"], BackendError),
        ([b"data: " + b"x" * MAX_EVENT_BYTES, b"x"], BackendError),
        ([b"event: error\ndata: plain words\n\n"], BackendError),
        ([event(x_groq={"error": "over capacity"})], BackendError),
        ([event(error={"message": "bad seed", "code": 400})], InvalidRequest),
        ([event(error={"message": "slow down"}, status_code=429)], Overloaded),
    ],
    ids=range(9),
)
def test_a_failure_inside_a_200_reply_is_raised(events, expected):
    with pytest.raises(expected):
        read_reply(events)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (failure(400), InvalidRequest),
        (failure(400, failed_generation="{"), BackendError),
        (failure(401), BackendError),
        (failure(404), BackendError),
        (failure(413), InvalidRequest),
        (failure(413, code="rate_limit_exceeded"), Overloaded),
        (failure(429, headers={"retry-after": "soon"}), Overloaded),
        (failure(498), Overloaded),
        (failure(502), BackendError),
    ],
)
def test_a_status_decides_whose_fault_it_is(answer, expected):
    with pytest.raises(expected):
        read_reply(answer.steps, answer.status, answer.headers)
