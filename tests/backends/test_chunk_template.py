"""Reading events by their shape must give what parsing them would."""

import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laneway.adapter import BackendError
from laneway_backends.wire import reply
from laneway_backends.wire.chunk_template import find_template
from tests.backends.calls import Kept
from tests.support.backend import delta, ending, event, tool_piece

AWKWARD = ['"', "\\", '"}}]}\n\ndata: {"', "\n\n", "data: ", "\u2028", "🙂", "", "content", "\0"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=3).map("".join)
events = st.one_of(
    texts.map(lambda text: delta(content=text)),
    texts.map(lambda text: delta(content=text)),
    texts.map(lambda text: delta(reasoning=text)),
    texts.map(lambda text: delta(content="x", reasoning_content=text)),
    texts.map(lambda text: delta(index=1, content=text)),
    texts.map(lambda text: event(choices=[{"index": 0, "text": text}])),
    texts.map(lambda text: tool_piece(0, text, "f")),
    st.just(b": ping\n\n"),
    st.just(b"event: other\n"),
)


class Counting(Kept):
    tokens = 0

    def text(self, text, tokens, is_reasoning):
        self.tokens += tokens
        super().text(text, tokens, is_reasoning)


@mock.patch("laneway_backends.wire.tool_calls._new_id", str)
def read(reads):
    reader = reply.ReplyReader(kept := Counting(), 2)
    reader.head(200, {})
    for data in reads:
        reader.body(data)
    return kept


@given(st.lists(st.tuples(events, st.integers(1, 4))), st.data())
def test_any_stream_in_any_reads_gives_what_one_parse_gives(runs, data):
    stream = [each for each, count in runs for _ in range(count)]
    reads = [b""]
    for each in stream:
        cut = data.draw(st.sampled_from([0, 0, 0, None, len(each) // 2]))
        reads[-1] += each[:cut]
        reads += [] if cut is None else [each[cut:]]
    with mock.patch.object(reply, "LONG_READ_BYTES", data.draw(st.sampled_from([1, 1 << 20]))):
        templated = read(reads)
    with mock.patch.object(reply, "MAX_TEMPLATES", 0):
        parsed = read([b"".join(stream)])
    assert parsed.tokens == 0
    assert templated.output == parsed.output


def test_events_that_come_together_are_joined_and_still_counted():
    kept = read([delta(content="a"), delta(content="b"), delta(content="c") + delta(content="d")])
    assert ([each.text for each in kept.received], kept.tokens) == (["a", "b", "cd"], 2)


def test_long_reads_cut_in_mid_event_are_still_joined_however_many_come():
    pieces, size = [f"{n} " for n in range(20_000)], reply.LONG_READ_BYTES + 1
    stream = b"".join(delta(content=piece) for piece in pieces)
    reads = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert len(reads) > 2 * reply.MAX_TEMPLATES
    kept = read(reads)
    assert kept.output.text == "".join(pieces)
    assert len(kept.received) < len(pieces) / 10


@pytest.mark.parametrize("place", [0, 100, 200])
def test_a_long_read_is_not_read_past_its_done(place):
    stream = [delta(content="x" * 50)] * 200
    stream.insert(place, b"data: [DONE]\n\n")
    kept = read([delta(content="a"), b"".join(stream) + b"data: {"])
    assert kept.output.text == "a" + "x" * 50 * place


@pytest.mark.parametrize("broken", [b'c", "x": "', b"\xff", b"\\", b'"'])
def test_a_string_that_is_not_one_is_parsed_after_all(broken):
    reads = [delta(content="a"), delta(content="b"), delta(content="?").replace(b"?", broken)]
    if broken.startswith(b"c"):
        assert read(reads).output.text == "abc"
    else:
        with pytest.raises(BackendError, match="malformed"):
            read(reads)


@pytest.mark.parametrize(
    "chunk",
    [
        {"content": "decoy", "choices": [{"index": 0, "delta": {"content": "a"}}]},
        {"choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}]},
        {"choices": [{"index": 0, "delta": {"content": "a"}}], "usage": {"completion_tokens": 1}},
        {"choices": [{"index": 0, "delta": {"content": "a"}, "logprobs": {"content": []}}]},
    ],
)
def test_an_event_that_says_more_gives_no_template(chunk):
    assert find_template(json.dumps(chunk).encode()) is None


@pytest.mark.parametrize("field", ["content", "reasoning"])
async def test_a_long_reply_reaches_the_caller_unchanged(rig, backend, field):
    pieces = [f"{n}{AWKWARD[n % len(AWKWARD)]}" for n in range(30)]
    steps = [step for piece in pieces for step in (delta(**{field: piece}), 0.002)]
    backend.answer([*steps, *ending()])
    stream = await rig.openai.chat.completions.create(
        model="m", messages=[{"role": "user", "content": "hi"}], stream=True
    )
    deltas = [chunk.choices[0].delta async for chunk in stream]
    assert "".join(getattr(each, field, None) or "" for each in deltas) == "".join(pieces)
    assert [each.role for each in deltas].count("assistant") == 1
