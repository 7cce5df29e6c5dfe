"""The fuzz targets: functions of bytes that raise if a parser breaks one of its promises."""

import asyncio
import atexit
import base64
import re
from contextlib import suppress
from functools import partial
from itertools import pairwise
from random import Random
from unittest import mock

import msgspec
import uvloop
from google.protobuf.message import DecodeError

from laneway.core.audio import AudioSize
from laneway.core.errors import BackendError, InvalidRequest, Overloaded
from laneway.core.events import Reply
from laneway.core.media_sizes import MAX_RECORDING_TOKENS, MIN_TOKENS, size_of
from laneway.core.request import Operation, prompt_bytes
from laneway.protocols.anthropic.requests import read_messages_call
from laneway.protocols.body import decode_body
from laneway.protocols.codecs import CODECS
from laneway.protocols.openai.speech import read_speech
from laneway.protocols.openai.transcripts import _TranscriptWriter
from laneway.protocols.responses.requests import ResponseRequest
from laneway.scheduling.state.cache import CacheIndex
from laneway.scheduling.state.cache_events import CacheEvents
from laneway.servers.grpc import parsing, statuses
from laneway.servers.grpc import requests as grpc_requests
from laneway.servers.grpc.connection import GrpcConnection
from laneway.servers.http.connection import MAX_PIPELINED, HttpConnection
from laneway.servers.port import Peer, Port
from laneway.v1.inference_pb2 import GenerateRequest
from laneway_backends.anthropic import AnthropicAdapter
from laneway_backends.claude.reply import MessageReader
from laneway_backends.gemini import GeminiAdapter
from laneway_backends.groq import GroqAdapter
from laneway_backends.llamacpp import LlamaCppAdapter
from laneway_backends.vllm import VllmAdapter
from laneway_backends.wire import connection, reply
from laneway_backends.wire.audio import TranscriptReader, form_body
from laneway_backends.wire.kv_events import EventDecoder
from laneway_backends.wire.sse import EventParser
from tests.backends.calls import Kept

# The adapters only build bodies, and never connect.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
SETTINGS = {"url": "http://127.0.0.1:1", "models": ["m"], "api_key_env": None}
ADAPTERS = [
    kind(kind.Settings(name="a", adapter="a", **SETTINGS))
    for kind in (VllmAdapter, GroqAdapter, LlamaCppAdapter, AnthropicAdapter, GeminiAdapter)
]
# One loop serves every input, since making one costs more than most inputs do.
atexit.register((loop := uvloop.new_event_loop()).close)
run = loop.run_until_complete


def cut(data, places=None):
    """Cuts bytes at some of `places`, or anywhere. The same bytes are always cut the same way."""
    random = Random(data)
    share = random.choice([0.02, 0.2, 0.7, 1])
    cuts = [at for at in places or range(len(data)) if random.random() < share]
    return [data[start:end] for start, end in pairwise(sorted({0, *cuts, len(data)}))]


class Transport(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__()
        self.protocol, self.closed, self.aborted = protocol, False, False
        protocol.connection_made(self)

    async def play(self, reads):
        """Delivers reads until either side closes, and lets tasks run after each."""
        for data in reads:
            await asyncio.sleep(0)
            if not self.closed:
                self.protocol.data_received(data)
        for _ in range(MAX_PIPELINED + 2):
            await asyncio.sleep(0)
        self.closed = True
        self.protocol.connection_lost(None)
        await asyncio.sleep(0)

    def close(self):
        self.closed = True

    def abort(self):
        self.closed = self.aborted = True

    write_eof = close

    def is_closing(self):
        return self.closed

    get_extra_info = write = writelines = pause_reading = resume_reading = get_write_buffer_size = (
        lambda *_: 0
    )
    set_write_buffer_limits = write


class Handler:
    upload_routes, max_body_bytes = {("POST", "/upload")}, 64

    def __init__(self):
        self.requests, self.entries = [], []

    def screen(self, exchange, body_bytes):
        if exchange.path == "/refused":
            exchange.refusal = InvalidRequest("refused")
        else:
            exchange.permit = Entry()
            self.entries.append(exchange.permit)

    def shed(self, exchange):
        return None

    async def handle(self, exchange):
        if exchange.refusal:
            self.requests.append(None)
        else:
            body = await exchange.upload.read() if exchange.upload else exchange.body
            head = exchange.method, exchange.path, exchange.query, exchange.headers
            self.requests.append((*head, body))
        exchange.respond(exchange.refusal_status or 200, {}, b"")


class Entry:
    name, is_held = "tenant", True

    def hold(self, *_):
        self.is_held = True

    def close(self):
        self.is_held = False


def http_server(data):
    """Checks that cuts change no request, and that a lost connection leaves nothing held."""

    async def serve(reads):
        port = Port(1, Peer(is_local=False, server_port=0), lambda work: work())
        await (transport := Transport(HttpConnection(handler := Handler(), port))).play(reads)
        assert not any([port._head_bytes, port.connections, *port._idle.values()])
        assert not any(entry.is_held for entry in handler.entries)
        assert len(asyncio.all_tasks()) == 1
        # Whether a connection outlasts a refusal depends on how much of the request had come.
        served = handler.requests[: [*handler.requests, None].index(None) + 1]
        return served, transport.aborted or len(handler.entries) >= MAX_PIPELINED

    (whole, cut_short), (pieces, _) = run(serve([data])), run(serve(cut(data)))
    assert cut_short or whole == pieces


def grpc_server(data):
    """Checks that no frames crash a connection, and that its loss leaves no call running."""

    async def echo(stream):
        try:
            while found := await stream.read(64, lambda _: None):
                stream.send(found[1])
            stream.end(statuses.OK)
        except InvalidRequest as error:
            stream.end(statuses.trailers_for(error, "id"))
        finally:
            stream.close()

    def answer(stream):
        stream.run(echo(stream))
        tasks.append(stream._task)

    async def serve(reads):
        port = Port(1, Peer(is_local=False, server_port=0), lambda work: work())
        await Transport(GrpcConnection(answer, port)).play(reads)
        assert not any([port.connections, *port._idle.values()])
        assert all(task.cancelled() or task.result() is None for task in tasks)

    tasks = []
    run(serve([HTTP2_PREFACE + data]))
    run(serve([HTTP2_PREFACE, *cut(data)]))


class Recorder(connection.Reader):
    status, headers, content = 0, None, b""

    def head(self, status, headers):
        self.status, self.headers = status, dict(headers)

    def body(self, data):
        self.content += data


def http_client(data):
    """Checks that cuts change no reply, and that the only error is `BackendError`."""

    async def fetch(reads):
        transport = Transport(client := connection.Connection(lambda _: None))
        exchange = asyncio.create_task(client.exchange([], reader := Recorder()))
        await transport.play(reads)
        assert exchange.done()
        with suppress(BackendError):
            await exchange
            return vars(reader)

    assert run(fetch([data])) == run(fetch(cut(data)))


def sse(data):
    """Checks that cuts change no event."""
    parser = EventParser()
    assert EventParser().feed(data) == [event for read in cut(data) for event in parser.feed(read)]


@mock.patch("laneway_backends.wire.tool_calls._new_id", str)
def reply_reader(data):
    """Checks that templates change no reply, and that each error is one that adapters may raise."""

    def read(reads, **limits):
        with mock.patch.multiple(reply, **limits):
            reader = reply.ReplyReader(kept := Kept(), 1)
            reader.head(200, {})
            try:
                any(reader.body(each) is connection.ReadState.DONE for each in reads)
                ending = reader.finish()
            except (BackendError, InvalidRequest, Overloaded) as error:
                ending = str(error)
        return kept.output, ending

    parsed = read([data], MAX_TEMPLATES=0, LONG_READ_BYTES=len(data) + 1)
    if "malformed chunk" in str(parsed[1]):  # A template may join two halves of a character.
        return
    for reads in cut(data), cut(data, [end.end() for end in re.finditer(b"\n\n", data)]):
        assert read(reads, LONG_READ_BYTES=256) == parsed


def message_reader(data):
    """Checks that cuts change no reply from Claude, and that its errors are an adapter's."""

    def read(reads):
        reader = MessageReader(kept := Kept())
        reader.head(200, {})
        try:
            any(reader.body(each) is connection.ReadState.DONE for each in reads)
            ending = reader.finish()
        except (BackendError, InvalidRequest, Overloaded) as error:
            ending = str(error)
        assert all(call.index >= 0 for call in kept.output.tool_calls)
        return kept.output, ending

    assert read([data]) == read(cut(data))


def audio_form(data):
    """Checks that a form, and the recording in it, is refused as invalid or has a sane length."""
    headers = {"content-type": "multipart/form-data; boundary=b"}
    with suppress(InvalidRequest):
        request = CODECS["/v1/audio/transcriptions"](data, headers, "id")[0].request
        assert 0 < request.audio.size.seconds <= len(data)
        send(request)


def transcript_reader(data):
    """Checks that cuts change no transcript, and that each can be written in every format."""

    def read(reads):
        reader = TranscriptReader(kept := Kept(), (), ())
        reader.head(200, {"content-type": "text/event-stream"} if data[:1] != b"{" else {})
        try:
            any(reader.body(each) is connection.ReadState.DONE for each in reads)
            reply = Reply(None, [kept.output], reader.finish(), None, 0, 0, 0)
            writers = (_TranscriptWriter(f, AudioSize()) for f in ("json", "text", "srt", "vtt"))
            return [writer.whole(reply) for writer in writers]
        except (BackendError, InvalidRequest, Overloaded) as error:
            return str(error)

    assert read([data]) == read(cut(data))


def send(request):
    """Does with an accepted request what the gateway does on its way to a backend."""
    prompt_bytes(request)
    if request.audio:
        form_body(request.audio.fields, request.audio)
        return
    for adapter in ADAPTERS:
        if not adapter.capabilities(request.model).missing(request.features):
            builders = {
                Operation.EMBEDDING: adapter.embedding_body,
                Operation.RERANK: adapter.rerank_body,
            }
            with suppress(InvalidRequest):
                msgspec.json.encode(builders.get(request.operation, adapter.body)(request))


def read_response(data):
    call = (request := ResponseRequest(decode_body(data, {}))).read({}, [], {})
    msgspec.json.encode(request.echo())
    return call


def json_apis(data):
    """Checks that each API refuses a body with `InvalidRequest`, or can send it to a backend."""
    for read in (
        *(partial(codec, data, {}, "id") for codec in CODECS.values()),
        lambda: read_messages_call(decode_body(data, {}), {}),
        lambda: read_response(data),
        lambda: read_speech(data, {}),
    ):
        with suppress(InvalidRequest):
            send(read()[0].request)


def grpc_api(data):
    """Checks that the field counter misses nothing that protobuf keeps, then as `json_apis`."""

    def count(data):
        return run(parsing._count_values(data, GenerateRequest.DESCRIPTOR))

    try:
        counted, message = count(data), GenerateRequest.FromString(data)
    except (DecodeError, IndexError, InvalidRequest):
        return
    # Written again, a map's entry gains the key and the value that it was sent without.
    has_maps = message.metadata or message.extra_parameters.fields
    counted += bool(message.prompt_token_ids)  # Packing the ids adds a field that holds them.
    assert count(message.SerializeToString()) <= counted * (3 if has_maps else 1)
    with suppress(InvalidRequest):
        send(grpc_requests.read_call(message, True, None).request)


def kv_events(data):
    """Whatever an engine reports, the cache index stays consistent and within its bound."""
    events, index = [], CacheIndex()
    with suppress(ValueError, RecursionError):
        events = [each for piece in EventDecoder().decode(data) for each in piece]
    corrections, blocks = CacheEvents(index), [(1, 20), (2, 20), (3, 20)]
    corrections.expect(blocks, is_alone=True)
    index.open(blocks)
    index.close(blocks, len(blocks))
    corrections.apply(events * 2, 0, has_peers=False, max_blocks=8)
    assert len(corrections._paired) <= 8
    for tier in (index, index.host):
        assert tier.idle_tokens == sum(each.tokens for each in tier.idle.values())


def media_part(data):
    """Any file, and any text in place of one, gets a size within the limits."""
    for text in "data:;base64," + base64.b64encode(data).decode(), data.decode(errors="replace"):
        for kind in "image_url", "input_audio", "video_url":
            size = size_of({"type": kind, kind: {"url": text}}, 0)
            assert MIN_TOKENS <= size.tokens <= MAX_RECORDING_TOKENS
