import pytest

from tests.engines.llama import running_llama
from tests.engines.vllm import MODEL, running_vllm


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    """A real llama-server, whose model `smol` both chats and embeds."""
    exact = "--no-cache-prompt"  # A cached prompt rounds differently.
    folder = tmp_path_factory.mktemp("llama")
    with running_llama(folder, exact, "--embeddings", "--pooling", "mean") as url:
        yield url


@pytest.fixture(scope="module")
def exact_vllm(tmp_path_factory):
    """A real vLLM as a trainer runs it, but with no prefix cache, which would round differently."""
    flags = "--no-enable-prefix-caching", "--enable-scale-out"
    tools = "--enable-auto-tool-choice", "--tool-call-parser=hermes"
    folder = tmp_path_factory.mktemp("vllm")
    with running_vllm(folder, MODEL, *flags, *tools, VLLM_SERVER_DEV_MODE="1") as url:
        yield url
