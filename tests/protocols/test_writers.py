"""From a backend's bytes to a client's events, however the bytes are cut."""

import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from laneway.core.errors import BackendError
from laneway.core.events import Delta, Reply, Route
from laneway.core.request import Request
from laneway.protocols.anthropic.replies import MessageWriter
from laneway.protocols.responses.replies import ResponseWriter
from laneway.protocols.responses.requests import ResponseRequest
from laneway.serving.agent_transcript import AgentTranscript
from laneway_backends.wire.reply import ReplyReader
from tests.support.agent_apis import read_message_stream, read_response_stream
from tests.support.backend import delta, ending, tool_piece
from tests.support.rig import HI

TOKENS = st.lists(st.text('a "\\\n%é😀\u2028', min_size=1, max_size=4), max_size=6)
CALLS = st.lists(st.dictionaries(st.sampled_from("xy"), st.text('b"é\n', max_size=4)), max_size=3)
CUTS = st.lists(st.integers(0, 3000), max_size=12)


class Pipe:
    """A relay, with neither scheduler nor socket."""

    def __init__(self, api):
        if api == "messages":
            self.writer = MessageWriter(Request(model="m", messages=HI), True, {})
            self._read = read_message_stream
        else:
            request = ResponseRequest({"model": "m", "input": "hi"})
            request.read({}, [], {})
            self.writer = ResponseWriter(request.echo(), request.toolbox, False)
            self._read = read_response_stream
        self.transcript = AgentTranscript(Request(model="m", messages=HI))
        self.sent = self.writer.first_events()

    def deltas(self, deltas):
        self.sent += self.writer.events(self.transcript.pass_on(deltas))

    def text(self, text, parts, is_reasoning):
        if self.transcript.edits:
            return self.deltas([Delta("", text) if is_reasoning else Delta(text)])
        self.transcript.note_text(text, is_reasoning)
        self.sent += self.writer.text_event(text, is_reasoning)
        return None

    def still_working(self):
        pass

    def feed(self, stream, cuts):
        reader, places = ReplyReader(self, 1), sorted({0, len(stream), *cuts})
        for start, end in pairwise(places):
            if stream[start:end]:
                reader.body(stream[start:end])
        return reader

    def finish(self, finish):
        self.sent += self.writer.events(self.transcript.release(finish))
        if isinstance(self.writer, ResponseWriter):
            self.sent += self.writer.conclude(Reply(Route("", "", "", ""), (), finish, 0, 0, 0, 0))
        return self._read(self.sent + self.writer.last_events(finish))


def steps_of(thoughts, words, calls):
    steps = [delta(reasoning=each) for each in thoughts] + [delta(content=each) for each in words]
    for index, arguments in enumerate(map(json.dumps, calls)):
        steps += tool_piece(index, arguments[:1], f"f{index}"), tool_piece(index, arguments[1:])
    return steps


def calls_in(turn):
    return [block[2] for block in turn.blocks if block[0] == "call"]


@settings(max_examples=60)
@given(st.sampled_from(["responses", "messages"]), TOKENS, TOKENS, CALLS, CUTS)
def test_a_reply_is_the_same_wherever_its_bytes_are_cut(api, thoughts, words, calls, cuts):
    pipe = Pipe(api)
    stream = b"".join(steps_of(thoughts, words, calls) + ending())
    turn = pipe.finish(pipe.feed(stream, cuts).finish())
    texts = [("reasoning", "".join(thoughts)), ("text", "".join(words))]
    named = [("call", f"f{index}", arguments) for index, arguments in enumerate(calls)]
    assert turn.blocks == [block for block in texts if block[1]] + named


@settings(max_examples=120)
@given(st.sampled_from(["responses", "messages"]), TOKENS, TOKENS, CALLS, CUTS, st.data())
def test_nothing_is_lost_or_repeated_wherever_backends_die(api, thoughts, words, calls, cuts, data):
    pipe, text = Pipe(api), "".join(words)

    def asked_for():
        if so_far := pipe.transcript.rest().reply_so_far:
            assert text.startswith(so_far)
            return steps_of([], list(text[len(so_far) :]), calls)
        return steps_of(thoughts, words, calls)

    steps = asked_for()
    for _ in range(data.draw(st.integers(1, 3))):
        stream = b"".join(steps)
        pipe.feed(stream[: data.draw(st.integers(0, len(stream)))], cuts)
        assert not pipe.transcript.obstacle()
        pipe.transcript.cut(1)
        pipe.sent += pipe.writer.moved()
        steps = asked_for()
    turn = pipe.finish(pipe.feed(b"".join(steps + ending()), cuts).finish())
    assert (turn.joined("reasoning"), turn.joined("text")) == ("".join(thoughts), text)
    assert calls_in(turn) == calls


def test_a_failure_ends_each_stream_in_its_own_way(api):
    pipe = Pipe(api)
    pipe.deltas([Delta("Hal")])
    turn = pipe._read(pipe.sent + pipe.writer.error_events(BackendError("it died")))
    assert turn.error["message"] == "it died"
    assert turn.error.get("code", turn.error.get("type")) in ("server_error", "api_error")
