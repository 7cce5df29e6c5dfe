"""Stock agents and SDKs, each through a tool loop, given only a base URL and a key."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.backend import HANG, delta, ending, failure, tool_piece, words

pytestmark = [pytest.mark.clients, pytest.mark.timeout(180)]

HERE, INSTALLED = Path(__file__).parent, Path(".venv-clients").absolute()
PYTHON = [INSTALLED / "bin/python", HERE / "loop.py"]
NODE = ["node", "--input-type=module", "-e", (HERE / "loop.mjs").read_text()]
CODEX = [INSTALLED / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--json"]
CLAUDE = [INSTALLED / "node_modules/.bin/claude", "--allowedTools", "Bash", "--verbose"]
CLIENTS = {
    "codex": [*CODEX, "--sandbox", "danger-full-access", "Say the word."],
    "claude-code": [*CLAUDE, "--output-format", "stream-json", "-p", "Say the word."],
    "openai": [*PYTHON, "openai"],
    "anthropic": [*PYTHON, "anthropic"],
    "openai-agents": [*PYTHON, "openai_agents"],
    "pydantic-ai-responses": [*PYTHON, "pydantic_ai", "openai-responses:m"],
    "pydantic-ai-messages": [*PYTHON, "pydantic_ai", "anthropic:m"],
    "vercel-responses": [*NODE, "openai"],
    "vercel-messages": [*NODE, "anthropic"],
    "go": ["./loop"],
}
CODEX_SETTINGS = """
model = "m"
model_provider = "laneway"
model_providers.laneway = {{name = "Laneway", base_url = "{url}/v1", env_key = "LANEWAY_API_KEY"}}
check_for_update_on_startup = false
analytics.enabled = false
features = {{plugins = false, apps = false}}
"""
ARGUMENT_OF_TOOL = {"exec_command": "cmd", "Bash": "command", "shell": "command"}


class Model:
    """Thinks, speaks and calls the client's shell; then says what the shell printed."""

    def __init__(self, backends):
        self.turns, self.dies_in_call, self.refusals = [], False, 0
        for backend in backends:
            backend.default = lambda body, backend=backend: self._answer(backend, body)

    def _answer(self, backend, body):
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        if not (tool := next((name for name in names if name in ARGUMENT_OF_TOOL), None)):
            return words("A title")
        self.turns.append(body)
        if word := re.search(r"word-\d+", json.dumps(body["messages"])):
            if self.refusals:
                self.refusals -= 1
                return failure(400, "This model's maximum context length is 4000000 tokens.")
            return words("It is ", f"<{word[0]}>")
        arguments = json.dumps({ARGUMENT_OF_TOOL[tool]: "echo word-$((6*7))"})
        start = [delta(reasoning="I need a shell."), delta(content="Let me look.")]
        start.append(tool_piece(0, arguments[:9], tool))
        if self.dies_in_call:
            self.dies_in_call = False
            asyncio.get_running_loop().call_later(0.1, backend.stop)
            return [*start, HANG]
        return [*start, tool_piece(0, arguments[9:]), *ending("tool_calls")]


def build_go_client(folder):
    generate = [f"--{plugin}_out={folder}/src" for plugin in ("go", "go-grpc")]
    (folder / "src").mkdir()
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *generate]
    subprocess.run([*protoc, *Path("protos").rglob("*.proto")], check=True)
    env = {"GO111MODULE": "off", "GOPATH": f"{folder}:/usr/share/gocode", "CGO_ENABLED": "0"}
    build = ["go", "build", "-o", folder / "loop", HERE / "loop.go"]
    subprocess.run(build, env=os.environ | env, check=True)


@pytest.fixture
async def fleet(serve, fake, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    backends = [await fake(), await fake()]
    entries = ({"name": f"gpu-{n}", "url": each.url} for n, each in enumerate(backends))
    return await serve(*entries, tenants=[{"name": "t", "api_key_env": "KEY"}]), Model(backends)


async def run(client, rig, home):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(CODEX_SETTINGS.format(url=rig.url))
    (home / "node_modules").symlink_to(INSTALLED / "node_modules")
    if client == "go":
        await asyncio.to_thread(build_go_client, home)
    env = {
        "HOME": str(home),
        "PATH": f"{Path(shutil.which('node')).parent}:/usr/bin:/bin",
        "OPENAI_BASE_URL": f"{rig.url}/v1",
        "ANTHROPIC_BASE_URL": rig.url,
        "LANEWAY_ADDRESS": rig.address,
        "ANTHROPIC_MODEL": "m",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "m",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "DO_NOT_TRACK": "1",
    } | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "LANEWAY_API_KEY"), "secret")
    options = {"env": env, "cwd": home, "stdin": subprocess.DEVNULL, "capture_output": True}
    done = await asyncio.to_thread(
        subprocess.run, CLIENTS[client], timeout=150, text=True, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("dies", [False, True], ids=["plain", "backend killed in the call"])
@pytest.mark.parametrize("client", CLIENTS)
async def test_a_client_finishes_a_tool_loop(fleet, tmp_path, client, dies):
    rig, model = fleet
    model.dies_in_call = dies
    output = await run(client, rig, tmp_path)
    assert "It is <word-42>" in output
    assert output.count("Let me look.") == 1
    assert len(model.turns) == 2 + dies
    first, last = model.turns[0], model.turns[-1]
    called, answered = last["messages"][len(first["messages"]) :][:2]
    assert last["messages"][: len(first["messages"])] == first["messages"]
    assert last["tools"] == first["tools"]
    if client != "pydantic-ai-responses":  # It sends a summary back as text.
        assert (called["content"], called["reasoning"]) == ("Let me look.", "I need a shell.")
    assert [call["id"] for call in called["tool_calls"]] == [answered["tool_call_id"]]
    assert await rig.metric("requests_total", outcome="failed") == 0
    assert await rig.metric("failovers_total") == dies
    if client in ("codex", "claude-code"):
        assert await rig.metric("requests_total", class_="agent") == 2


async def test_claude_code_compacts_when_the_context_is_full(fleet, tmp_path):
    rig, model = fleet
    model.refusals = 2  # With its `max_tokens`, and without.
    output = await run("claude-code", rig, tmp_path)
    assert "compact" in output.partition("tool_result")[2]
    assert "It is <word-42>" in output
