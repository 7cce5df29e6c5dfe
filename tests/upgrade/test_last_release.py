"""What a user wrote by following the last release's docs works unchanged with this version."""

import asyncio
import contextlib
import json
import re
import sys

import pytest
import yaml

from laneway.client import AsyncClient
from laneway.config.loading import load_config
from tests.support.backend import HANG
from tests.support.jobs import answer_of, echo, numbered, prompt_of, results_of, submit
from tests.support.process import run, serving
from tests.support.rig import until

pytestmark = [pytest.mark.upgrade, pytest.mark.timeout(120)]


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@contextlib.asynccontextmanager
async def in_thread(manager):
    """Enters a blocking context off the event loop, on which the scripted backend must answer."""
    with contextlib.ExitStack() as stack:
        yield await asyncio.to_thread(stack.enter_context, manager)


@pytest.fixture
async def gateway(new, fake, tmp_path):
    """The addresses of this version, in front of the model that the docs name."""
    backend = await fake("smol")
    backend.default = echo
    entry = {"name": "a", "adapter": "vllm", "url": backend.url}
    async with in_thread(serving(tmp_path, entry, program=new.laneway)) as (_, listen):
        yield listen


@pytest.mark.parametrize("library", ["old", "new"])
async def test_its_programs_run(library, old, gateway, request, tmp_path, monkeypatch):
    """With the old client and its generated code, as well as with this version's."""
    sdk, stream = blocks_in(old.source / "docs/clients.md", "python")
    batch, job = blocks_in(old.source / "docs/jobs.md", "python")
    sdk = (
        sdk.replace("127.0.0.1:8080", gateway["http"]) + "print(reply.choices[0].message.content)\n"
    )
    wait = "while client.batches.retrieve(batch.id).status != 'completed': pass\n"
    batch = batch.replace(
        "batch = client.batches.retrieve", wait + "batch = client.batches.retrieve"
    )
    program = sdk + batch + stream.replace("127.0.0.1:50051", gateway["grpc"]) + job
    body = {"model": "smol", "messages": [{"role": "user", "content": "file"}]}
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "requests.jsonl").write_text(json.dumps(line))
    (tmp_path / "prompts.txt").write_text("first\n")
    monkeypatch.setenv("PYTHONPATH", str(request.getfixturevalue(library).source / "router"))
    monkeypatch.setenv("LANEWAY_ADDRESS", gateway["grpc"])

    ran = await asyncio.to_thread(run, "-c", program, program=sys.executable, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    reply, output, replies, result = filter(None, ran.stdout.splitlines())
    assert (reply, answer_of(output), replies) == ("re: Hi", "re: file", "re: Hire: Hi")
    assert answer_of(result.removeprefix("request-1 a ")) == "re: first"


async def test_its_commands_call_this_gateway(old, gateway, tmp_path, monkeypatch):
    async def laneway(*arguments):
        ran = await asyncio.to_thread(run, *arguments, program=old.laneway, cwd=tmp_path)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    monkeypatch.setenv("LANEWAY_ADDRESS", gateway["grpc"])
    (tmp_path / "prompts.csv").write_text("id,prompt\nq,first\n")
    assert (await laneway("chat", "Hi")).strip() == "re: Hi"
    await laneway("batch", "prompts.csv", "-o", "results.jsonl")
    assert answer_of((tmp_path / "results.jsonl").read_text()) == "re: first"
    assert "completed" in await laneway("jobs")


def test_its_plugin_conforms_and_serves(old, new, tmp_path, monkeypatch):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    page = (old.source / "docs/adapters.md").read_text()
    for name, text in re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", page, re.M | re.S):
        (source / name).write_text(text)
    install = "-m", "pip", "install", "--no-deps", "--target", site, source
    run(*install, program=sys.executable, timeout=100, check=True)
    monkeypatch.setenv("PYTHONPATH", f"{site}:{new.source / 'router'}")

    checked = run(source / "check.py", program=sys.executable)
    assert "cancellation" in checked.stdout, checked.stderr
    backend = {"name": "mirror", "adapter": "echo", "prefix": "You said:"}
    with serving(tmp_path, backend, program=new.laneway) as (_, listen):
        reply = run("chat", "--address", listen["grpc"], "hello there", program=new.laneway)
    assert reply.stdout.strip() == "You said: hello there", reply.stderr


def test_its_configurations_load(old, tmp_path):
    """A fragment from the docs is given a backend, and the tenant that it may name."""
    pages = old.source / "README.md", *old.source.glob("docs/*.md")
    texts = [block for page in pages for block in blocks_in(page, "yaml")]
    texts += [path.read_text() for path in old.source.glob("deploy/**/laneway.yaml")]
    documents = [yaml.safe_load(text) for text in texts]
    documents.append(yaml.safe_load((old.source / "deploy/keda/values.yaml").read_text())["config"])
    keys = json.loads((old.source / "deploy/laneway.schema.json").read_text())["properties"].keys()
    usual = {"backends": [{"name": "a", "adapter": "vllm", "url": "gpu:8000"}]}
    usual["tenants"] = [{"name": "evals", "api_key_env": "KEY"}]
    documents = [{"backends": each} if isinstance(each, list) else each for each in documents]
    configurations = [usual | each for each in documents if each.keys() <= keys]
    assert len(configurations) >= 10
    for configuration in configurations:
        (path := tmp_path / "laneway.yaml").write_text(json.dumps(configuration))
        assert len(load_config(path).backends) == len(configuration["backends"])


async def test_a_job_that_it_left_half_done_in_postgresql_is_finished(
    old, new, backend, postgres, tmp_path
):
    """`tests/promises` has the same for SQLite."""
    entry, state = {"adapter": "vllm", "url": backend.url}, postgres.new_database()
    backend.default = lambda body: echo(body) if len(prompt_of(body)) == 2 else [HANG]
    first = serving(tmp_path, entry | {"name": "old"}, program=old.laneway, state=state)
    async with in_thread(first) as (process, listen), AsyncClient(listen["grpc"]) as client:
        job = await submit(client, tmp_path, numbered(20))

        async def is_half_done():
            return (await client.get_job(job.id)).batch.succeeded == 10

        await until(is_half_done, 30)
        process.kill()

    backend.default = echo
    second = serving(tmp_path, entry | {"name": "new"}, program=new.laneway, state=state)
    async with in_thread(second) as (_, listen), AsyncClient(listen["grpc"]) as client:
        results = await results_of(client, job)
    assert [answer_of(result.output_json) for result in results] == [f"re: p{n}" for n in range(20)]
    assert [result.backend for result in results] == ["old"] * 10 + ["new"] * 10
