"""`laneway batch` and `laneway jobs`, as commands."""

import asyncio
import csv
import json
import signal
import subprocess

import pytest

from tests.support.jobs import answer_of, echo, numbered
from tests.support.process import LANEWAY, run, started
from tests.support.rig import until


@pytest.fixture
def laneway(rig, backend, tmp_path, monkeypatch):
    backend.default = echo
    monkeypatch.setenv("LANEWAY_ADDRESS", rig.address)
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **options: asyncio.to_thread(run, *arguments, **options)


def answers(path):
    return list(map(answer_of, path.read_text().splitlines()))


async def test_a_table_is_answered_in_order_and_can_be_found_again(laneway, backend, tmp_path):
    (tmp_path / "in.csv").write_text("Question\nb\na\n")
    done = await laneway("batch", "in.csv", "-o", "out", "--column", "question", "--max-tokens", 5)
    assert (done.returncode, answers(tmp_path / "out")) == (0, ["re: b", "re: a"]), done.stderr
    assert backend.seen[0].body["max_tokens"] == 5
    job_id = (await laneway("jobs")).stdout.splitlines()[1].split()[0]
    assert "2 answered and 0 failed" in (await laneway("jobs", "show", job_id)).stdout
    await laneway("jobs", "attach", job_id, "-o", "again")
    assert answers(tmp_path / "again") == ["re: b", "re: a"]
    assert (tmp_path / "again").stat().st_mode & 0o777 == 0o600
    assert "add --overwrite" in (await laneway("jobs", "attach", job_id, "-o", "in.csv")).stderr
    assert (await laneway("jobs", "delete", job_id)).returncode == 0
    assert "there is no job" in (await laneway("jobs", "cancel", job_id)).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "in.csv", "out", "state"]


async def test_an_interrupted_command_attaches_to_its_job(laneway, backend, tmp_path):
    (tmp_path / "in.jsonl").write_text(numbered(3))
    go_on = asyncio.Event()
    backend.default = lambda body: [go_on, *echo(body)]
    with started(LANEWAY, "batch", "in.jsonl", "-o", "out", stderr=subprocess.PIPE) as first:
        await until(lambda: backend.open_replies == 3, 30)
        first.send_signal(signal.SIGINT)
        assert b"attach again" in (await asyncio.to_thread(first.communicate))[1]
    assert (tmp_path / "out.job").stat().st_mode & 0o777 == 0o600
    other = await laneway("batch", "in.jsonl", "-o", "out", "--max-tokens", 1)
    assert "other options" in other.stderr
    go_on.set()
    assert "Attached" in (await laneway("batch", "in.jsonl", "-o", "out")).stderr
    assert (answers(tmp_path / "out"), len(backend.seen)) == (["re: p0", "re: p1", "re: p2"], 3)


async def test_failures_show_in_the_status_and_spare_an_old_output(laneway, tmp_path):
    partly = await laneway("batch", "/dev/stdin", "-o", "out", input=numbered(1) + "{oops\n")
    assert (partly.returncode, "line 2: not valid JSON" in partly.stderr) == (3, True)
    before = (tmp_path / "out").read_text()
    assert (
        "add --overwrite" in (await laneway("batch", "/dev/stdin", "-o", "out", input="x")).stderr
    )
    wholly = await laneway("batch", "/dev/stdin", "-o", "out", "--overwrite", input=numbered(1) * 2)
    assert (wholly.returncode, "already used" in wholly.stderr) == (1, True)
    assert "is the input" in (await laneway("batch", "out", "-o", "out")).stderr
    assert "No such file" in (await laneway("batch", "none", "-o", "new")).stderr
    assert (tmp_path / "out").read_text() == before


async def test_ids_come_from_the_column_that_is_named(laneway, tmp_path):
    (tmp_path / "in.csv").write_text("Question ID,topic,prompt\nq7,a,b\nq8,a\n")
    assert "'qid'" in (await laneway("batch", "in.csv", "-o", "out", "--id-column", "qid")).stderr
    done = await laneway("batch", "in.csv", "-o", "out", "--id-column", "question_id")
    results = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [result["custom_id"] for result in results] == ["q7", "q8"]
    assert "line 3: it ends after 2 of the 3 columns" in done.stderr


async def test_responses_are_written_to_a_table_that_keeps_its_mode(laneway, tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    (out := tmp_path / "out.csv").touch()
    out.chmod(0o640)
    await laneway("batch", "in.txt", "-o", out.name, "--endpoint", "responses", "--overwrite")
    (row,) = csv.DictReader(out.read_text("utf-8-sig").splitlines())
    assert (row["text"], row["prompt_tokens"], row["finish_reason"]) == ("re: a", "7", "completed")
    assert out.stat().st_mode & 0o777 == 0o640
