"""Whatever a backend sends, only the three documented errors come out."""

import contextlib
import json
import random

from hypothesis import given
from hypothesis import strategies as st

from laneway.adapter import BackendError, InvalidRequest, Overloaded
from laneway_backends.groq import GroqAdapter
from laneway_backends.vllm import VllmAdapter
from laneway_backends.wire.embeddings import read_embeddings
from laneway_backends.wire.reply import ReplyReader
from tests.backends.calls import Kept
from tests.support.backend import words

STATUSES = [200, 200, 200, 204, 301, 400, 402, 404, 413, 429, 503]
ODD_VALUES = [
    None,
    True,
    -1,
    2,
    400,
    429,
    503,
    10**30,
    1e308,
    "",
    "abort",
    "\ud800",
    [],
    {},
    [None],
]
CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": "{"}}
TOKEN = {"token": "a", "logprob": -1, "bytes": [97], "top_logprobs": [{"token": "b"}]}
COLUMNS = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}]}
COUNTS = {"prompt_tokens": 1, "completion_tokens_details": {"reasoning_tokens": 1}}
ERROR = {"message": "no", "code": 400, "param": "n", "status_code": 429}
BODIES = [
    {"choices": [{"index": 0, "delta": {"tool_calls": [CALL]}, "logprobs": {"content": [TOKEN]}}]},
    {"choices": [{"text": "a", "logprobs": COLUMNS, "finish_reason": "stop"}], "usage": COUNTS},
    {"x_groq": {"usage": COUNTS, "error": ERROR}},
    {"error": ERROR, "detail": [ERROR]},
]


def read(pieces, status=200, headers=None):
    reader = ReplyReader(Kept(), 1, GroqAdapter.limit_headers, VllmAdapter.status_overrides)
    try:
        reader.head(status, headers or {})
        any(map(reader.body, pieces))
        reader.finish()
    except (BackendError, InvalidRequest, Overloaded) as error:
        str(error).encode()


def spoiled(value, chance):
    if chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: spoiled(item, chance) for key, item in value.items()}
    return [spoiled(item, chance) for item in value] if isinstance(value, list) else value


@given(st.lists(st.binary()), st.sampled_from(STATUSES), st.text() | st.floats().map(str))
def test_any_bytes_with_any_headers(pieces, status, value):
    names = ("retry-after", "x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens")
    read(pieces, status, dict.fromkeys(names, value))
    read([b"data: %b\n\n" % piece for piece in pieces])


def test_chunks_with_values_of_the_wrong_type():
    chance = random.Random(1)
    for _ in range(4000):
        bodies = [json.dumps(spoiled(b, chance)).encode() for b in chance.choices(BODIES, k=3)]
        read([chance.choice([b"", b"event: error\n"]) + b"data: %b\n\n" % b for b in bodies])
        read(bodies[:1], chance.choice(STATUSES), {"content-type": "application/json"})


def test_a_stream_with_bytes_changed():
    chance = random.Random(1)
    for _ in range(3000):
        stream = bytearray(b"".join(words("é", "b")))
        for _ in range(3):
            at = chance.randrange(len(stream))
            stream[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        read([bytes(stream)])


def test_nesting_of_any_depth():
    for depth in (100, *range(850, 1000), 100_000):
        error = b'{"error":{"message":%b}}' % (b"[" * depth + b"]" * depth)
        tokens = b'{"token":"a","top_logprobs":[' * (depth // 2) + b"]}" * (depth // 2)
        read([error], 500)
        read([b"data: %b\n\n" % error])
        read([b'data: {"choices":[{"logprobs":{"content":[%b]}}]}\n\n' % tokens])


def test_embeddings_with_values_of_the_wrong_type():
    chance = random.Random(1)
    body = {"data": [{"embedding": [0.5]}, {"index": 1, "embedding": "AAAAAA=="}], "usage": COUNTS}
    for _ in range(2000):
        with contextlib.suppress(BackendError):
            read_embeddings(json.dumps(spoiled(body, chance)).encode(), 2)
