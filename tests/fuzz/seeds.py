"""The inputs that each fuzz target starts from, and a mutator that keeps JSON well formed."""

import json
from pathlib import Path

import ngh2
from google.protobuf.json_format import ParseDict

from laneway.v1.inference_pb2 import GenerateRequest
from tests.fuzz import targets
from tests.support import claude, media
from tests.support.audio import WEBM, transcript, wav
from tests.support.engine import CLEARED, as_array, batch, removed, stored
from tests.support.http2 import framed, head

DOCUMENTS = json.loads(Path(__file__).with_name("seeds.json").read_text())
CHUNKED = b"transfer-encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n1\r\n!\r\n0\r\ntrailer: x\r\n\r\n"
SIZED = b"content-length: 2\r\n\r\nhi"
HEADERS = [b"", b"expect: 100-continue\r\n", b"connection: close\r\n"]
HEADERS += [b"connection: upgrade\r\nupgrade: h2c\r\n"]
RESTS = [header + body for header in HEADERS for body in (CHUNKED, SIZED, b"\r\n")]
LINES = [b"POST /a?b HTTP/1.1", b"POST /upload HTTP/1.1", b"POST /refused HTTP/1.1"]
LINES += [b"GET http://a/b HTTP/1.0", b"CONNECT a:1 HTTP/1.1"]
STATUSES = [b"HTTP/1.1 200 OK", b"HTTP/1.0 429 No", b"HTTP/1.1 100 Go\r\n\r\nHTTP/1.1 200 OK"]
EVENTS = [b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in DOCUMENTS["chunks"]]
KV_EVENTS = [stored([1], medium="CPU"), stored([1, 2], "laneway-3"), stored([3, 4], "laneway-9", 2)]
KV_EVENTS += [removed([2, 3]), removed([1, 2], medium="CPU"), stored([5], parent=4), CLEARED]
PART = b"--b\r\ncontent-disposition: form-data; name="
FORM = PART + b"model\r\n\r\nm\r\n" + PART + b'file; filename="a.x"\r\n\r\n%b\r\n--b--\r\n'
CONTAINERS = b"ID3\4" + bytes(6) + b"\xff\xfb\x90\0", b"fLaC\0\0\0\x22", b"OggS", b"\0\0\0\x08ftyp"


def http2_frames(*bodies):
    """Returns calls with these bodies, a reset of the last one, a ping and a GOAWAY."""
    client = ngh2.Connection(ngh2.Role.CLIENT)
    client.initiate_connection()
    for body in bodies:
        client.send_data(stream := client.send_request(head()), body, end_stream=len(body) < 10)
    frames = client.data_to_send()
    client.reset_stream(stream)
    client.ping()
    client.send_goaway()
    return (frames + client.data_to_send()).removeprefix(targets.HTTP2_PREFACE)


SEEDS = {
    targets.grpc_server: [
        http2_frames(framed(b"hi"), framed(b"a") * 2, framed(bytes(99)), b"\0\0\0", b""),
    ],
    targets.http_server: [
        (line + b"\r\nhost: a\r\n" + rest) * 2 for line in LINES for rest in RESTS
    ],
    targets.http_client: [line + b"\r\n" + rest for line in STATUSES for rest in RESTS],
    targets.sse: [b"\xef\xbb\xbfevent: a\r\ndata: b\rdata\n\n: ping\r\n\r\ndata:c\n\n"],
    targets.reply_reader: [
        EVENTS[0] * 4 + e * 4 + EVENTS[-1] + b"data: [DONE]\n\n" for e in EVENTS
    ],
    targets.message_reader: [
        b"".join(
            claude.message(claude.THOUGHT, claude.text("é"), claude.REDACTED, claude.use(a=1))
        ),
        b"".join(claude.message(claude.use(), reason="stop_sequence", stop="a")[:-1])
        + claude.named("error", error={"type": "overloaded_error", "message": "no"}),
    ],
    targets.audio_form: [FORM % file for file in (wav(0.01), WEBM[:20], *CONTAINERS)],
    targets.transcript_reader: [
        b"".join(transcript({"stream": True})),
        *transcript({"response_format": "verbose_json"}).steps,
        b'data: {"type": "transcript.text.done", "text": "a", "usage": {"seconds": 1}}\n\n',
    ],
    targets.kv_events: [batch(*KV_EVENTS), batch(*map(as_array, KV_EVENTS))],
    targets.media_part: [
        *(media.image(9, 7, each) for each in media.FORMATS),
        wav(0.01),
        media.mp4(2),
    ],
    targets.json_apis: [json.dumps(body).encode() for body in DOCUMENTS["bodies"]],
    targets.grpc_api: [ParseDict(DOCUMENTS["grpc"], GenerateRequest()).SerializeToString()],
}


def places(value):
    """Yields the container and the key of every value inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


AWKWARD = [json.dumps(value) for value in DOCUMENTS["awkward"]]
AWKWARD += ["9" * 400, "[" * 70 + "]" * 70]
PIECES = [(key, json.dumps(parent[key])) for parent, key in places(DOCUMENTS)]


def mutate_json(data, random):
    """Removes, replaces or adds a few values, at any depth, with pieces of the seeds."""
    root = [json.loads(data)]
    for _ in range(random.randint(1, 3)):
        parent, key = random.choice([*places(root[0])] or [(root, 0)])
        name, piece = random.choice(PIECES)
        value = random.choice([json.loads(piece), json.loads(random.choice(AWKWARD))])
        match random.randrange(4):
            case 0 if parent is not root:
                del parent[key]
            case 1 if isinstance(parent, dict):
                parent[str(name)] = value
            case 1:
                parent.insert(key, value)
            case _:
                parent[key] = value
    return json.dumps(root[0]).encode()
