"""Replies that are not quite in OpenAI's shape, and can be read all the same."""

import json

import pytest

from laneway.adapter import TokenLogprob
from laneway_backends.wire.embeddings import read_embeddings
from laneway_backends.wire.models import read_models
from laneway_backends.wire.ranking import read_ranking
from tests.backends.calls import read_reply
from tests.support.backend import delta, event

OTHER = {"token": "b", "logprob": -2}
COLUMNS = {"tokens": ["a"], "token_logprobs": [-1]}
ENTRY = {"token": "a", "logprob": -1}


@pytest.mark.parametrize(
    ("logprobs", "others"),
    [
        (COLUMNS | {"top_logprobs": [{"b": -2}]}, 1),
        (COLUMNS | {"top_logprobs": [[OTHER]]}, 1),
        (COLUMNS | {"top_logprobs": [OTHER]}, 1),
        (COLUMNS | {"top_logprobs": [[["b", -2]]]}, 1),
        (COLUMNS | {"top_logprobs": {"b": -2}}, 1),
        (COLUMNS | {"top_logprobs": {}}, 0),
        (COLUMNS | {"top_logprobs": [[]]}, 0),
        (COLUMNS | {"top_logprobs": [{"b": None}]}, 0),
        ({"content": [ENTRY | {"top_logprobs": {"b": -2}}]}, 1),
        ([ENTRY | {"top_logprobs": [OTHER]}], 1),
        (-1, 0),
    ],
)
def test_log_probabilities_are_read_in_any_shape(logprobs, others):
    choice = {"text": "a", "logprobs": logprobs, "finish_reason": "stop"}
    output, _ = read_reply([event(choices=[choice])])
    assert output.logprobs == [TokenLogprob("a", -1, None, [TokenLogprob("b", -2)] * others)]


def test_numbers_may_be_strings_and_ids_numbers():
    call = {"index": "0", "id": 7, "function": {"name": "f", "arguments": "{}"}}
    output, _ = read_reply([delta("tool_calls", index=0.0, content="null", tool_calls=[call])])
    assert (output.text, output.tool_calls[0].id) == ("null", "7")


def test_a_reply_in_one_document_needs_no_finish_reason():
    body = json.dumps({"choices": [{"message": {"content": "a"}}]}).encode()
    assert read_reply([body], headers={"content-type": "application/json"})[1].reasons == ["stop"]


def test_a_context_length_may_be_a_string():
    assert read_models(b'[{"id": "m", "context_length": "8"}]').contexts == {"m": 8}


def test_vectors_with_no_index_are_in_order():
    body = json.dumps({"data": [{"embedding": [0]}, {"embedding": [2], "index": None}]})
    assert read_embeddings(body.encode(), 2).vectors == [bytes(4), b"\0\0\0\x40"]


@pytest.mark.parametrize(("field", "score"), [("data", "relevance_score"), ("results", "score")])
def test_a_ranking_may_have_other_names(field, score):
    body = json.dumps({field: [{"index": 1, score: 0.9}, {"index": 0, score: 0}]})
    assert read_ranking(body.encode(), 2).scores == [0, 0.9]
