import os

import pytest

from tests.engines.vllm import MODEL, running_vllm
from tests.support.process import get, started, wait_for
from tests.support.rig import free_port


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    """A real llama-server, whose model `smol` both chats and embeds."""
    port = free_port()
    command = [
        *(os.environ["LLAMA_SERVER"], "--model", os.environ["GGUF"], "--alias", "smol"),
        *("--host", "127.0.0.1", "--port", port, "--offline", "--no-webui", "--metrics"),
        "--no-cache-prompt",  # A cached prompt rounds differently.
        *("--ctx-size", 4096, "--parallel", 2, "--threads", 1, "--embeddings", "--pooling", "mean"),
    ]
    with (
        (tmp_path_factory.mktemp("llama") / "log").open("w") as log,
        started(*command, stdout=log, stderr=log),
    ):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/health"), 120)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def exact_vllm(tmp_path_factory):
    """A real vLLM as a trainer runs it, but with no prefix cache, which would round differently."""
    flags = "--no-enable-prefix-caching", "--enable-scale-out"
    tools = "--enable-auto-tool-choice", "--tool-call-parser=hermes"
    folder = tmp_path_factory.mktemp("vllm")
    with running_vllm(folder, MODEL, *flags, *tools, VLLM_SERVER_DEV_MODE="1") as url:
        yield url
