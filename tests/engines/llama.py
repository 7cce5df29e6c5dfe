"""How the tests start a real llama-server."""

import contextlib
import os

from tests.support.process import get, started, wait_for
from tests.support.rig import free_port


@contextlib.contextmanager
def running_llama(folder, *args):
    """Yields its URL once it is ready. Its model is `smol`, and its log is `folder/log`."""
    port = free_port()
    command = [
        *(os.environ["LLAMA_SERVER"], "--model", os.environ["GGUF"], "--alias", "smol"),
        *("--host", "127.0.0.1", "--port", port, "--offline", "--no-webui", "--metrics"),
        *("--ctx-size", 4096, "--parallel", 2, "--threads", 1, *args),
    ]
    with (folder / "log").open("w") as log, started(*command, stdout=log, stderr=log):
        wait_for(lambda: get(f"http://127.0.0.1:{port}/health"), 120)
        yield f"http://127.0.0.1:{port}"
