import pytest

from laneway.core.errors import SetupError
from laneway.tools.simulation.traces import read_trace

AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.5000000,374,44
2023-11-16 18:15:48.0000000,1396,0
"""
MOONCAKE = """\
{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}
{"timestamp": 3000, "input_length": 1030, "output_length": 7, "hash_ids": [0, 3, 4]}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        AZURE.encode("utf-16"),
        ",arrived_at,num_prefill_tokens,num_decode_tokens\n0,0.0,374,44\n1,1.5,1396,0\n",
        AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
        "Exported trace\n\n" + AZURE.replace(",", ";").replace("ContextT", "context t") + ";;\n",
        '"GeneratedTokens","TIMESTAMP","ContextTokens"\n0,11.5,1396.0\n44,10,374',
    ],
)
def test_an_azure_trace_is_read_however_it_was_saved(read, content):
    sizes = [(a.at, a.prompt_tokens, a.reply_tokens) for a in read(content)]
    assert sizes == [(0, 374, 44), (1.5, 1396, 1)]


def test_mooncake_requests_share_only_their_leading_blocks(read):
    first, second = read(MOONCAKE)
    assert (second.at, len(first.prefixes)) == (3, 2)
    assert [a == b for a, b in zip(first.prefixes, second.prefixes, strict=True)] == [True, False]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (AZURE.replace("1396", '"1,396"'), ":3: '1,396' is not a count"),
        (AZURE.replace("2023-11-16", "01/02/2023"), ":2: .* is not a time"),
        (AZURE.replace(",44", ""), ":2: a column is missing"),
        (AZURE.splitlines()[0], "no requests"),
        (MOONCAKE.replace("1030", "-1"), ":2: .*input_length"),
        ('{"laneway_log": 2}', ":1: not a line of Laneway's request log"),
        (b"\x89PNG\x00\x01\x02\xff", "not a trace"),
    ],
)
def test_a_bad_trace_is_refused_by_line_and_cause(read, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(content)


def test_a_logged_turn_follows_its_sessions_last_unless_they_overlapped(read):
    line = '{{"laneway_log": 1, "at": {}, "prompt_tokens": 9, "completion_tokens": 1{}}}\n'.format
    turn = ', "session": 5, "duration_s": 2'
    log = line(100, turn) + line(101, "") + line(105, turn) + line(106, turn) + line(109, "")
    assert [each.pause_s for each in read(log)] == [None, None, 3, None, None]


def test_only_the_last_line_of_a_request_log_may_be_cut_short(read):
    line = '{"laneway_log": 1, "at": 5, "prompt_tokens": 9, "completion_tokens": 2}\n'
    assert len(read(line + line[:30])) == 1
    with pytest.raises(SetupError, match=":2: not a line"):
        read(f"{line}{line[:30]}\n{line}")
