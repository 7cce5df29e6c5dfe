import io
import json

import pytest

from laneway.jobs.job import BadFile
from laneway.jobs.readers.examples import read_examples
from laneway.jobs.readers.formats import read_records

ASK, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}
GOOD = json.dumps({"messages": [ASK, ANSWER]})
CLEAN = {"messages": [ASK, ANSWER | {"weight": 1}], "tools": None}


def read(content, name="train.jsonl"):
    data = content if isinstance(content, bytes) else content.encode()
    lines = read_examples(read_records(io.BytesIO(data), name, "prompt"), "m")
    return [json.loads(line.body) for line in lines]


def calling(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (f"\r\n{GOOD}\r\n".encode("utf-16"), "train.jsonl"),
        (f"[\n{GOOD}\n]", "train.json"),
        (json.dumps([ASK, ANSWER]), "train.jsonl"),
        ('{"prompt": "Hi", "completion": "Ahoy", "source": 1}', "train.jsonl"),
        ('{"prompt": "Hi", "completion": "Ahoy", "messages": null}', "train.jsonl"),
        ("prompt,completion,temperature\nHi,Ahoy,hot", "train.csv"),
        ("Prompt;Completion\nHi;Ahoy", "train.csv"),
        (GOOD.replace('"Ahoy"', '[{"type": "text", "text": "Ahoy"}]'), "train.jsonl"),
    ],
)
def test_each_usual_form_gives_the_same_example(content, name):
    assert read(content, name) == [CLEAN]


def test_a_rows_system_prompt_is_trained_with_its_messages():
    (example,) = read(json.dumps({"system": "Be brief", "messages": [ASK, ANSWER]}))
    assert example["messages"] == [{"role": "system", "content": "Be brief"}, *CLEAN["messages"]]


def test_a_tool_calls_arguments_are_parsed_for_the_template():
    (example,) = read(json.dumps({"messages": [ASK, calling('{"a": 1}')]}))
    assert example["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASK]}, "no assistant turn"),
        ({"messages": [ASK, ANSWER | {"weight": 0}]}, "no assistant turn"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, r"messages\[1\].weight"),
        ({"system": "Be brief", "prompt": "", "completion": "Paris"}, "prompt is empty"),
        ({"messages": [ANSWER]}, "answers nothing"),
        ({"messages": [ASK, ANSWER | {"content": " "}]}, "nothing in it"),
        ({"messages": [ASK | {"role": "human"}, ANSWER]}, r"messages\[0\].role"),
        ({"messages": [ASK | {"content": [{"type": "image_url"}]}, ANSWER]}, "images"),
        ({"messages": [ASK, calling("{")]}, "arguments in JSON"),
        ({"messages": [ASK, ANSWER], "functions": [{}]}, "functions is obsolete"),
        ({"messages": "Hi"}, "must be a list"),
        ({"conversations": []}, "only 'conversations'"),
        ({"messages": [ASK, ANSWER | {"content": "x" * (1 << 20)}]}, "over 1 MiB"),
        ({"messages": [ASK, ANSWER | {"content": "\ud800"}]}, "Unicode"),
        (7, "expected an example"),
    ],
)
def test_one_wrong_example_refuses_the_file_by_line_and_cause(row, cause):
    with pytest.raises(BadFile, match=f"^line 3: .*{cause}"):
        read(f"{GOOD}\n\n{json.dumps(row)}\n{GOOD}")
