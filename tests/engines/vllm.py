"""How the tests start a real vLLM, or have the gateway launch one."""

import contextlib
import os
import shutil

from tests.support.process import get, started, wait_for
from tests.support.rig import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "2",
}


def launch_of(*args, **env):
    """It asks for float32, since a CPU with no bfloat16 instructions emulates them very slowly."""
    return {
        "command": os.environ.get("VLLM", "vllm"),
        "model": MODEL,
        "args": ["--max-model-len=2048", "--dtype=float32", "--enforce-eager", *args],
        "env": ON_LOOPBACK | ({} if shutil.which("nvidia-smi") else ON_CPU) | env,
    }


@contextlib.contextmanager
def running_vllm(folder, model, *args, **env):
    """Yields the URL of a vLLM once it is ready. Its log is `folder/vllm.log`."""
    launch, port = launch_of(*args, VLLM_NO_USAGE_STATS="1", **env), free_port()
    command = launch["command"], "serve", model, "--host=127.0.0.1", f"--port={port}"
    with (
        (folder / "vllm.log").open("w") as log,
        started(
            *command, *launch["args"], env=os.environ | launch["env"], stdout=log, stderr=log
        ) as process,
    ):
        url = f"http://127.0.0.1:{port}"
        wait_for(lambda: process.poll() is not None or get(f"{url}/v1/models"), 600)
        assert process.poll() is None, (folder / "vllm.log").read_text()
        yield url
