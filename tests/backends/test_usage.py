"""Token counts, as each vendor reports them."""

import json

import pytest

from laneway.adapter import Usage
from laneway_backends.wire.embeddings import read_embeddings
from laneway_backends.wire.ranking import read_ranking
from tests.backends.calls import read_reply
from tests.support.backend import DONE, delta, event


def counts(prompt=100, completion=10, **others):
    return {"prompt_tokens": prompt, "completion_tokens": completion} | others


def thought(tokens):
    return {"completion_tokens_details": {"reasoning_tokens": tokens}}


ANTHROPICS = {"cache_read_input_tokens": 60, "cache_creation_input_tokens": 30}
TIMINGS = {"prompt_n": 40, "cache_n": 60, "predicted_n": 10}
THINKS, CACHED = Usage(100, 910, 0, 900), Usage(100, 10, 60)
WRITTEN = Usage(100, 10, 60, cache_write_tokens=30)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (counts(completion=910, total_tokens=1010, **thought(900)), THINKS),
        (counts(total_tokens=1010, **thought(900)), THINKS),
        (counts(total_tokens=1010, reasoning_tokens=900), THINKS),
        (counts(total_tokens=110, reasoning_tokens=900), THINKS),
        (counts(**thought(900)), THINKS),
        (counts(total_tokens=115, **thought(5)), Usage(100, 15, 0, 5)),
        (counts(total_tokens=115, cached_tokens=5, **thought(5)), Usage(100, 15, 5, 5)),
        (counts(total_tokens=1010), Usage(100, 910)),
        (counts(total_tokens=110, reasoning_tokens=4), Usage(100, 10, 0, 4)),
        (counts(cached_tokens=60), CACHED),
        (counts(cached_tokens=60, prompt_tokens_details={"cached_tokens": 0}), CACHED),
        (counts(prompt_cache_hit_tokens=60, prompt_cache_miss_tokens=40), CACHED),
        (counts(num_cached_tokens=60), CACHED),
        (counts(prompt_token_details={"cached_tokens": 60}), CACHED),
        (counts(total_tokens=110, **ANTHROPICS), WRITTEN),
        (counts(10, total_tokens=110, **ANTHROPICS), WRITTEN),
        (counts(40, cached_tokens=60), CACHED),
        (counts(total_tokens=110, cached_tokens=500), Usage(100, 10, 100)),
        ({"input_tokens": 10, "output_tokens": 10} | ANTHROPICS, WRITTEN),
        (counts(prompt_tokens_details={"cached_tokens": 60, "cache_write_tokens": 30}), WRITTEN),
        (
            {"input_tokens": 100, "output_tokens": 10}
            | {"input_tokens_details": {"cached_tokens": 60}},
            CACHED,
        ),
        (counts(0, 0, input_tokens=100, output_tokens=10), Usage(100, 10)),
        (counts(100.0, "10", prompt_tokens_details=[], cached_tokens="?"), Usage(100, 10)),
        (counts(None, total_tokens=110), Usage(100, 10)),
        (counts(completion=None, total_tokens=110), Usage(100, 10)),
        (counts(0, 0, total_tokens=0), None),
        (counts(-1, -1), None),
        ({"cost": 1}, None),
    ],
)
def test_each_name_of_a_count_is_read(given, expected):
    assert read_reply([delta("stop"), event(usage=given)])[1].usage == expected


def ends(index=0, **fields):
    return event(choices=[{"index": index, "delta": {}, "finish_reason": "stop"} | fields])


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([ends(usage=counts(cached_tokens=60))], CACHED),
        ([ends(usage=counts()), event(usage=counts())], Usage(100, 10)),
        ([ends(), event(timings=TIMINGS)], CACHED),
        ([ends(), event(timings=TIMINGS, usage=counts())], CACHED),
        ([event(usage=counts(completion=n)) for n in (1, 10)] + [ends()], Usage(100, 10)),
        ([event(usage=counts(100, 0)), ends(), event(usage=counts(0))], Usage(100, 10)),
        ([ends(), event(usage=counts()), event(usage=counts(0, 0))], Usage(100, 10)),
    ],
)
def test_each_place_of_usage_is_read(events, expected):
    assert read_reply(events)[1].usage == expected


def test_the_completions_of_choices_add_up_and_their_prompt_counts_once():
    events = [ends(index, usage=counts()) for index in (0, 1)]
    assert read_reply(events, choice_count=2)[1].usage == Usage(100, 20)


@pytest.mark.parametrize(
    "fields",
    [
        {"usage": {"prompt_tokens": 7, "total_tokens": 7}},
        {"usage": {"prompt_tokens": 0, "total_tokens": 7}},
        {"usage": {"total_tokens": 7.0}},
        {"usage": {"input_tokens": "7"}},
        {"tokens": {"input_tokens": 7}},
        {"meta": {"tokens": {"input_tokens": 7}, "billed_units": {"search_units": 1}}},
        {"meta": {"billed_units": {"input_tokens": 7}}},
    ],
)
def test_embeddings_and_rankings_count_their_inputs(fields):
    vectors = json.dumps({"data": [{"embedding": [1]}]} | fields).encode()
    scores = json.dumps({"results": [{"index": 0, "relevance_score": 1}]} | fields).encode()
    assert read_embeddings(vectors, 1).usage == read_ranking(scores, 1).usage == Usage(7, 0)


@pytest.mark.parametrize(
    ("given", "fields", "expected"),
    [
        ({"prompt_tokens": 100}, {}, (100, 3)),
        (counts(100, 0, total_tokens=100), {}, (100, 3)),
        ({"completion_tokens": 10}, {}, (pytest.approx(100, rel=0.3), 10)),
        (counts(100, 0), {"max_tokens": 0, "echo": True}, (100, 0)),
    ],
)
async def test_a_count_that_is_left_out_is_estimated(rig, backend, given, fields, expected):
    pieces = [event(choices=[{"index": 0, "text": text}]) for text in "abc"]
    backend.answer([event(choices=[], usage=given), *pieces, ends(), DONE])
    reply = await rig.openai.completions.create(model="m", prompt="word " * 80, **fields)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == expected
