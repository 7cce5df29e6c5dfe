"""A row means the same request in every format, and its other columns are never sent."""

import csv
import io
import json

import pytest

from laneway.jobs.job import CHAT, COMPLETIONS, EMBEDDINGS, GENERATE, RERANK, RESPONSES, BatchSpec
from laneway.jobs.readers.requests import with_parameters
from tests.jobs.test_readers import prompts, read, turns

SYSTEM = {"role": "system", "content": "Be brief"}
ANSWER = {"role": "assistant", "content": "secret"}
OTHERS = {"answer": "secret", "prediction": "secret", "text": "secret", "id": "7"}
OTHERS |= {"store": "secret"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
PARAMETERS = {
    "temperature": 0.5,
    "top_p": 0.9,
    "max_tokens": 7,
    "seed": -3,
    "n": 2,
    "logprobs": True,
    "stop": ["a", "b"],
    "tools": TOOLS,
    "tool_choice": "required",
    "reasoning_effort": "low",
    "response_format": {"type": "json_object"},
    "chat_template_kwargs": {"think": False},
    "user": "12",
    "metadata": {"data": "private"},
}


def as_csv(row, write=json.dumps):
    cells = [write(value) if isinstance(value, list | dict) else value for value in row.values()]
    csv.writer(text := io.StringIO()).writerows([row, cells])
    return text.getvalue()


FORMATS = {
    "in.jsonl": json.dumps,
    "in.json": lambda row: json.dumps([row], indent=1),
    "in.csv": as_csv,
    "pandas.csv": lambda row: as_csv(row, repr),
}


def request(content, name="in.jsonl", **spec):
    (line,) = read(content, name, **spec)
    assert not line.problem
    return line.endpoint, json.loads(with_parameters(line.body, BatchSpec(**spec)))


@pytest.mark.parametrize("model", [{}, {"model": "other"}], ids=["no model", "a model"])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("row", "spec", "endpoint", "body"),
    [
        ({"system": "Be brief", "prompt": "a"}, {}, CHAT, {"messages": [SYSTEM, *turns("a")]}),
        ({"prompt": "a"} | PARAMETERS, {}, CHAT, {"messages": turns("a")} | PARAMETERS),
        ({"prompt": "a", "top_p": "0.5"}, {}, CHAT, {"messages": turns("a"), "top_p": 0.5}),
        ({"prompt": "a", "stop": "5"}, {}, CHAT, {"messages": turns("a"), "stop": "5"}),
        ({"prompt": "a", "top_p": None, "system": ""}, {}, CHAT, {"messages": turns("a")}),
        ({"messages": turns("a"), "seed": 1}, {}, CHAT, {"messages": turns("a"), "seed": 1}),
        (
            {"system": "Be brief", "messages": turns("a")},
            {},
            CHAT,
            {"messages": [SYSTEM, *turns("a")]},
        ),
        ({"prompt": "a", "messages": [*turns("a"), ANSWER]}, {}, CHAT, {"messages": turns("a")}),
        ({"turns": ["a"]}, {"prompt_column": "turns"}, CHAT, {"messages": turns("a")}),
        ({"seed": 4, "prompt": "a"}, {"id_column": "seed"}, CHAT, {"messages": turns("a")}),
        (
            {"prompt": "a", "max_tokens": 3},
            {"endpoint": COMPLETIONS},
            COMPLETIONS,
            {"prompt": "a", "max_tokens": 3},
        ),
        (
            {"input": "a", "dimensions": 8, "temperature": 1},
            {"endpoint": EMBEDDINGS},
            EMBEDDINGS,
            {"input": "a", "dimensions": 8},
        ),
        (
            {"system": "Be brief", "input": "a", "max_tokens": 3, "reasoning_effort": "low"},
            {"endpoint": RESPONSES},
            RESPONSES,
            {
                "input": [SYSTEM, *turns("a")],
                "max_output_tokens": 3,
                "reasoning": {"effort": "low"},
            },
        ),
    ],
)
def test_a_row_makes_one_request_in_every_format(row, spec, endpoint, body, name, model):
    content = FORMATS[name](row | OTHERS | model)
    assert request(content, name, **spec) == (endpoint, body | {"model": "m"} | model)


@pytest.mark.parametrize("model", [{}, {"model": "m"}], ids=["no model", "a model"])
@pytest.mark.parametrize(
    ("row", "endpoint"),
    [
        ({"input": "a"}, EMBEDDINGS),
        ({"input": turns("a"), "instructions": "Be brief"}, RESPONSES),
        ({"query": "q", "documents": ["d"], "top_n": 1}, RERANK),
        ({"token_ids": [1], "sampling_params": {"max_tokens": 2}}, GENERATE),
    ],
)
def test_a_rows_keys_choose_its_endpoint(row, endpoint, model):
    assert request(json.dumps(row | OTHERS | model)) == (endpoint, row | {"model": "m"})


def test_a_body_is_sent_as_it_stands():
    body = {"model": "m", "messages": turns("a"), "an_engines_own": 1}
    assert request(json.dumps({"body": body} | OTHERS)) == (CHAT, body)


@pytest.mark.parametrize(
    ("body", "limit_of"),
    [
        ({"input": "a", "max_output_tokens": 9}, lambda body: body["max_output_tokens"]),
        ({"token_ids": [1]}, lambda body: body["sampling_params"]["max_tokens"]),
    ],
)
def test_the_jobs_max_tokens_holds_at_every_endpoint(body, limit_of):
    assert limit_of(request(json.dumps({"body": body}), parameters={"max_tokens": 2})[1]) == 2


@pytest.mark.parametrize(
    ("column", "cell", "value"),
    [
        ("Temperature", "0,5", 0.5),
        ("temperature", " .5 ", 0.5),
        ("Max Tokens", "12.0", 12),
        ("logprobs", "TRUE", True),
        ("top_p", "NaN", None),
        ("stop", '"\n"', "\n"),
        ("stop", "[END]", "[END]"),
    ],
)
def test_a_cell_is_read_as_spreadsheets_write_it(column, cell, value):
    _, body = request(f"prompt;{column}\na;{cell}\n", "in.csv")
    assert body.get(column.lower().replace(" ", "_")) == value


@pytest.mark.parametrize(
    ("content", "spec", "cause"),
    [
        ("prompt,temperature\na,hot", {}, "temperature"),
        ("prompt,temperature\na,9", {}, "temperature"),
        ("prompt,max_tokens\na,1.000", {}, "max_tokens"),
        ('prompt,max_tokens\na,"1,000"', {}, "max_tokens"),
        ("prompt,max_tokens\na,1.5", {}, "max_tokens"),
        ("prompt,tools\na,[oops", {}, "tools"),
        ("messages\nhello", {}, "messages must be a list"),
        ("id,prompt\n1,Hello, world", {}, "3 cells under 2"),
        ("id,prompt,answer\n1,Hello, world,", {}, "4 cells under 3"),
        ("id,prompt,\n1,Hello, world", {}, "3 cells under 2"),
        ("id,turns\n1,\"['a', 'b']\"", {"prompt_column": "turns"}, "2 turns"),
        ("system,prompt\ns,a", {"endpoint": COMPLETIONS}, "no place for 'system'"),
        ("stop,prompt\ns,a", {"endpoint": RESPONSES}, "no 'stop'"),
    ],
)
def test_a_bad_row_of_a_table_says_where_and_why(content, spec, cause):
    (line,) = read(content, "in.csv", **spec)
    assert (line.line, cause in line.problem) == (2, True), line.problem


@pytest.mark.parametrize(
    ("row", "spec", "cause"),
    [
        ({"turns": ["a", "b"]}, {"prompt_column": "turns"}, "2 turns"),
        ({"prompt": ["a", "b"]}, {}, "2 turns"),
        (["a", "b"], {}, "2 turns"),
        ({"instruction": "Translate", "input": "a", "output": "b"}, {}, "--column"),
        ({"input": "a"}, {"endpoint": CHAT}, "--column"),
        ({"input": "a", "previous_response_id": "resp_1"}, {"endpoint": RESPONSES}, "stored"),
    ],
)
def test_a_row_that_would_lose_part_of_its_prompt_is_refused(row, spec, cause):
    assert cause in read(f'"first"\n{json.dumps(row)}', **spec)[1].problem


def test_only_a_quoted_cell_keeps_its_spaces():
    table = 'id, prompt\n1,"    def f():\n  ""x"" "\n2, "  padded"\n3,  bare  \n'
    assert prompts(read(table, "in.csv")) == ['    def f():\n  "x" ', "  padded", "bare"]


@pytest.mark.parametrize(("cells", "choices"), [("123", [None] * 3), ("222", [2] * 3)])
def test_a_first_column_n_that_counts_up_numbers_the_rows(cells, choices):
    lines = read("n,prompt\n" + "".join(f"{cell},a\n" for cell in cells), "in.csv")
    assert [json.loads(line.body).get("n") for line in lines] == choices


def test_store_and_prediction_are_sent_in_the_form_that_the_api_gives_them():
    hints = {"store": True, "prediction": {"type": "content", "content": "a"}}
    _, body = request(as_csv({"prompt": "Hi"} | hints), "in.csv")
    assert {name: body[name] for name in hints} == hints
