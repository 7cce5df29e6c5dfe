"""Each public format's times are read in its own unit, and a doubt is refused."""

import json

import pytest

from laneway.core.errors import SetupError
from laneway.core.request import BYTES_A_TOKEN
from laneway.tools.simulation.traces import read_trace

EPOCH = 1_700_158_546
BAILIAN = {"chat_id": 1, "parent_chat_id": -1, "turn": 1, "hash_ids": []}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "trace").write_text(content)
        return read_trace(path)

    return read


def table(header, row, *times):
    return "\n".join([header, *(row.format(time) for time in times)])


def plain(heading, *times):
    return table(f"{heading},input_length,output_length", "{},374,44", *times)


def lines(key, *times, **others):
    rows = ({key: time, "input_length": 374, "output_length": 44} | others for time in times)
    return "\n".join(map(json.dumps, rows))


def weka(*requests, **options):
    return json.dumps({"id": "a", "block_size": 64, "requests": requests}, **options)


def turn(time, **others):
    return {"t": time, "type": "s", "in": 374, "out": 44} | others


TRACES = {
    "Azure 2024": table(
        "TIMESTAMP,ContextTokens,GeneratedTokens", "2024-05-12 00:{}+00:00,374,44", "00:00", "01:30"
    ),
    "Azure LMM": table(
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens",
        "2024-10-15T12:{}.269Z,1,374,44",
        *("00:00", "01:30"),
    ),
    "BurstGPT": table(
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Log Type",
        "{},s,43,GPT-4,374,44,API log",
        *(19440110.0, 19440200.0),
    ),
    "Vidur": table("arrived_at,num_prefill_tokens,num_decode_tokens", "{},374,44", 0, 90),
    "Splitwise": table(
        "request_id,arrival_timestamp,batch_size,prompt_size,token_size", "0,{},1,374,44", 5, 95
    ),
    "Mooncake": lines("timestamp", 0, 90_000, hash_ids=[1]),
    "Mooncake as CSV": table("timestamp,input_length,output_length,hash_ids", "{},374,44,", 0, 9e4),
    "Mooncake as an array": "[{}]".format(lines("timestamp", 0, 90_000).replace("\n", ",\n")),
    "a German spreadsheet": table("time_s;isl;osl", "{};3.74E+02;44", "0,5", "90,5"),
    "AIPerf": lines("timestamp", 1000, 91_000, session_id="a"),
    "Bailian": lines("timestamp", 61.5, 151.5, **BAILIAN),
    "WEKA": weka(turn(0), turn(90)),
    "WEKA, indented": weka(turn(0), turn(90), indent=2),
    "WEKA, a subagent": weka(turn(0), {"t": 80, "type": "subagent", "requests": [turn(10)]}),
    **{
        f"{form.__name__}, Unix time times {scale}": form(
            "timestamp", EPOCH * scale, (EPOCH + 90) * scale
        )
        for form in (plain, lines)
        for scale in (1, 10**3, 10**6, 10**9)
    },
    **{
        f"{form.__name__}, {heading}": form(heading, 0, time)
        for form in (plain, lines)
        for heading, time in {
            "timestamp_s": 90,
            "Time (s)": 90,
            "arrival_time_ms": 90_000,
            "timestampMs": 90_000,
            "timestamp_start_unix_ms": 90_000,
            "t [µs]": 90 * 10**6,
            "ts_ns": 90 * 10**9,
            "time in minutes": 1.5,
        }.items()
    },
}


@pytest.mark.parametrize("name", TRACES)
def test_two_requests_ninety_seconds_apart(read, name):
    found = [(round(a.at, 3), a.prompt_tokens, a.reply_tokens) for a in read(TRACES[name])]
    assert found == [(0, 374, 44), (90, 374, 44)]


@pytest.mark.parametrize(
    "content",
    [
        plain("timestamp", 0, 120, 250),
        plain("timestamps", 0, 120.5, 250.25),
        plain("arrival_time", *range(0, 60_000, 4)),
        table("TIMESTAMP,ContextTokens,GeneratedTokens", "{},374,44", 0, 1500, 3000),
        lines("timestamp", 0, 1, 2),
        lines("timestamp", 0, 0.5, 1.25, hash_ids=[1]),
        lines("time", 0, 120, 250),
    ],
    ids=range(7),
)
def test_a_unit_in_doubt_is_refused_with_how_to_settle_it(read, content):
    with pytest.raises(SetupError, match=r"seconds or milliseconds; rename .* timestamp_ms"):
        read(content)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (plain("timestamp", "1.70016E+12"), ":2: .* is not a time"),
        (plain("timestamp", "2024-05-12 00:00:00", 5), ":3: its times mix"),
        (plain("timestamp_s", "1,500"), ":2: it has more cells"),
        (lines("timestamp", 0) + "\n" + lines("delay", 500), ":2: .*timestamp"),
        (lines("delay", 500), "needs a timestamp"),
        (lines("timestamp", "NaN"), "negative or too large"),
    ],
)
def test_a_time_that_cannot_be_placed_is_refused(read, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(content)


def test_the_size_of_a_block_follows_from_the_count_of_its_ids(read):
    (arrival,) = read(lines("timestamp", 0, **BAILIAN | {"hash_ids": list(range(24))}))
    assert arrival.prefixes[-1][0] == 320 * BYTES_A_TOKEN


def test_conversations_with_ids_of_their_own_share_no_prefix(read):
    first, second = read("\n".join([weka(turn(0, hash_ids=[1, 2]))] * 2))
    assert (len(first.prefixes), set(first.prefixes) & set(second.prefixes)) == (2, set())
