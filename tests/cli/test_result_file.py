import csv
import io
import json

import pytest

from laneway.cli.result_file import result_writer


def table_of(suffix, *results):
    write = result_writer(file := io.StringIO(), suffix)
    for result in results:
        write(json.dumps({"custom_id": "a", "response": None, "error": None} | result))
    text = io.StringIO(file.getvalue().removeprefix("\ufeff"), newline="")
    return list(csv.DictReader(text, delimiter="\t" if suffix == ".tsv" else ","))


def answered(*texts):
    choices = [{"message": {"content": text}, "finish_reason": "stop"} for text in texts]
    return {"response": {"body": {"choices": choices, "usage": {"prompt_tokens": 7}}}}


@pytest.mark.parametrize("suffix", [".csv", ".CSV", ".tsv"])
def test_a_table_has_a_row_for_each_choice_and_each_error(suffix):
    rows = table_of(suffix, answered('one, "1"\n', "two"), {"error": {"message": "no"}})
    assert [(row["text"], row["prompt_tokens"], row["error"]) for row in rows] == [
        ('one, "1"\n', "7", ""),
        ("two", "7", ""),
        ("", "", "no"),
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@a", "\t=1", " \n=1", "\r1", "\uff1d1"])
def test_no_cell_is_a_formula(text):
    (row,) = table_of(".csv", answered(text) | {"custom_id": text})
    assert row["text"] == row["custom_id"] == f"'{text}"
