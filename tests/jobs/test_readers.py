"""The files that people bring."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from laneway.jobs.job import CHAT, COMPLETIONS, EMBEDDINGS, BadFile, BatchSpec
from laneway.jobs.readers.file import read_file
from laneway.jobs.readers.requests import with_parameters
from tests.support.jobs import batch_line

PROMPTS = ["Why, café?", 'Say "hi"; twice', "日本語 🙂"]


def read(content, name="in.jsonl", **spec):
    file = io.BytesIO(content if isinstance(content, bytes) else content.encode())
    return list(read_file(file, name, BatchSpec(default_model="m", **spec)))


def prompts(lines):
    return [line.problem or json.loads(line.body)["messages"][-1]["content"] for line in lines]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def each_line(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def turns(prompt):
    return [{"role": "user", "content": prompt}]


FILES = {
    "batch.jsonl": "".join(batch_line(f"id{n}", prompt) for n, prompt in enumerate(PROMPTS)),
    "bodies.jsonl": each_line({"model": "m", "messages": turns(each)} for each in PROMPTS),
    "rows.jsonl": each_line({"prompt": each, "answer": 4} for each in PROMPTS),
    "strings.jsonl": each_line(PROMPTS),
    "conversations.jsonl": each_line(map(turns, PROMPTS)),
    "array.json": json.dumps([{"prompt": each} for each in PROMPTS], indent=2),
    "strings.json": json.dumps(PROMPTS),
    "jq.json": "\n".join(json.dumps({"prompt": each}, indent=2) for each in PROMPTS),
    "misnamed.txt": each_line({"prompt": each} for each in PROMPTS),
    "lines.txt": "\n".join(PROMPTS) + "\n",
    "commas.csv": table([["id", "prompt"], *enumerate(PROMPTS)]),
    "semicolons.csv": table([["ID", " Prompt"], *enumerate(PROMPTS)], delimiter=";"),
    "titled.csv": "My prompts\n\n" + table([["n", "prompt"], *enumerate(PROMPTS)]),
    "typed.csv": "prompt\n" + "\n".join(PROMPTS) + "\n",
    "excel.txt": table([["id", "prompt"], *enumerate(PROMPTS)], delimiter="\t"),
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blanks": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "unended": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FILES)
def test_every_format_however_it_is_saved_gives_the_same_prompts(name, saving):
    assert prompts(read(SAVINGS[saving](FILES[name]), name)) == PROMPTS


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1), st.sampled_from([None, 1]))
def test_any_prompts_survive_an_array(texts, indent):
    assert prompts(read(json.dumps(texts, indent=indent), "in.json")) == texts


def test_an_array_far_larger_than_the_buffer_is_read_with_its_line_numbers():
    texts = [f"{n} " + "x" * (n % 7 * 70_000) for n in range(30)]
    lines = read(json.dumps(texts, indent=0), "in.json")
    assert (prompts(lines), [line.line for line in lines]) == (texts, list(range(2, 32)))


def test_a_bad_line_fails_alone_with_its_number_and_its_id():
    bad = [
        b'{"custom_id": "cut", "body": {"mess',
        batch_line("hot", temperature=9).encode().strip(),
        batch_line("far", url="/v1/images/edits").encode().strip(),
        b'{"prompt": "caf\xe9"}',
        b'{"question": "?"}',
        b"[" * 5000,
        b"7",
    ]
    lines = read(b"\n\n".join([batch_line("a").encode().strip(), *bad, b'"last"']))
    assert [(line.line, line.custom_id) for line in lines[1:4]] == [
        (3, "cut"),
        (5, "hot"),
        (7, "far"),
    ]
    causes = [
        "not valid JSON",
        "temperature",
        "url must be",
        "UTF-8",
        "'question'",
        "deep",
        "expected",
    ]
    assert all(cause in line.problem for cause, line in zip(causes, lines[1:-1], strict=True))
    assert prompts([lines[0], lines[-1]]) == ["a", "last"]


@pytest.mark.parametrize("first", ['{"prompt": "cut', "# my prompts", "{"])
def test_a_bad_first_line_does_not_spoil_the_rest(first):
    assert prompts(read(f'{first}\n{{"prompt": "a"}}\n{{"prompt": "b"}}\n'))[1:] == ["a", "b"]


@pytest.mark.parametrize("shape", [lambda prompt: {"prompt": prompt}, turns])
@pytest.mark.parametrize("first", ["a", "a" * 300_000], ids=["short", "long"])
def test_a_bad_line_fails_alone_whatever_the_first_line_is(shape, first):
    lines = read(each_line([shape(first)]) + "{oops\n" + each_line([shape("b")]))
    assert prompts(lines)[::2] == [first, "b"]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    ("row", "column"), [({"role": "cook", "prompt": "a"}, ""), ({"content": "a"}, "content")]
)
def test_an_array_of_rows_is_not_taken_for_a_conversation(row, column, indent):
    lines = read(json.dumps([row, row], indent=indent), "in.json", prompt_column=column)
    assert prompts(lines) == ["a", "a"]


def test_a_row_that_does_not_fit_its_headings_fails_alone():
    lines = read('id,prompt\n1,"two\nlines"\n2,oh, no\n3,\n4,"a" b\n,\n5,fine\n', "in.csv")
    assert [line.line for line in lines] == [2, 4, 5, 6, 8]
    causes = ["two\nlines", "put quotes", "empty", "quote is out of place", "fine"]
    assert all(cause in got for cause, got in zip(causes, prompts(lines), strict=True))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", "id,question\n1,Why?\n", "no column is headed 'prompt'"),
        ("in.csv", "prompt,Prompt\na,b\n", "two columns"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,b\n', "line 3: a quote"),
        ("prompts", "Why, though?\nHow?\n", "ends in .txt"),
        ("in.json", '[\n"a",\n{"prompt": b}\n]', "line 3: not valid JSON"),
        ("in.json", '["a", "b"', "never closed"),
        ("in.jsonl", b"\x1f\x8b\x08", "compressed"),
        ("in.xlsx", b"PK\x03\x04", "workbook"),
    ],
)
def test_a_file_that_cannot_be_read_with_certainty_is_refused(name, content, cause):
    with pytest.raises(BadFile, match=cause):
        read(content, name)


@pytest.mark.parametrize(
    ("line", "spec", "endpoint", "body"),
    [
        ({"prompt": "a", "answer": 1, "seed": 2}, {}, CHAT, {"messages": turns("a"), "seed": 2}),
        ({"body": {"prompt": "a", "model": "m"}}, {}, COMPLETIONS, {"prompt": "a"}),
        ({"input": "a", "model": "m"}, {}, EMBEDDINGS, {"input": "a"}),
        ("a", {"endpoint": EMBEDDINGS}, EMBEDDINGS, {"input": "a"}),
        ({"q": "a", "body": {}}, {"prompt_column": "q"}, CHAT, {"messages": turns("a")}),
        (
            {"messages": turns("a"), "max_completion_tokens": 9, "stream": True, "id": 1},
            {"parameters": {"max_tokens": 2}},
            CHAT,
            {"messages": turns("a"), "max_tokens": 2},
        ),
    ],
)
def test_a_lines_shape_and_the_jobs_options_make_its_request(line, spec, endpoint, body):
    (made,) = read(json.dumps(line), **spec)
    sent = json.loads(with_parameters(made.body, BatchSpec(**spec)))
    assert (made.endpoint, sent) == (endpoint, body | {"model": "m"})


def test_a_jobs_parameters_are_checked_with_each_line_but_not_stored_with_it():
    (line,) = read('"a"', parameters={"response_format": {"type": "json_object"}})
    assert json.loads(line.body) == {"model": "m", "messages": turns("a")}
    assert "temperature" in read('"a"', parameters={"temperature": 9})[0].problem


def test_lines_sort_by_shared_prefix_and_otherwise_stay_in_order():
    documents = [f"{'system ' * 60}{name * 900}" for name in "abc"]
    texts = [f"{document} question {n}" for n in range(4) for document in documents]
    lines = sorted(read(each_line(texts)), key=lambda line: (line.sort_key, line.number))
    assert all(len({text[500] for text in prompts(lines[n : n + 4])}) == 1 for n in (0, 4, 8))
    assert len({line.sort_key for line in read(each_line(PROMPTS))}) == 1


def test_a_file_that_pandas_wrote_runs():
    rows = [{"id": 7.0, "prompt": "a", "score": float("nan")}, {"id": 8.0, "prompt": "b \ud83c"}]
    lines = read("".join(json.dumps(row) + "\n" for row in rows), id_column="id")
    assert ([line.custom_id for line in lines], prompts(lines)) == (["7", "8"], ["a", "b \ufffd"])


@pytest.mark.parametrize(
    "others", [{"query": "q", "documents": ["d"]}, {"sampling_params": {}}, {"messages": None}]
)
def test_a_prompt_wins_over_a_rows_other_columns(others):
    assert prompts(read(each_line([{"prompt": "a"} | others]))) == ["a"]


@pytest.mark.parametrize(
    "first",
    ["Prompt, in one word, means what?", "Define: token, prompt, top k", '{"a": 1} as YAML'],
)
def test_a_text_file_whose_first_prompt_looks_like_a_header_or_json_is_read_by_line(first):
    lines = [first, "Second question, please", "Third"]
    assert prompts(read("\n".join(lines), "in.txt")) == lines


def test_a_table_in_a_text_file_is_still_a_table():
    assert prompts(read('Custom ID,Prompt\na,"Why, then?"\n', "in.txt")) == ["Why, then?"]
