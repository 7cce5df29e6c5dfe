"""Starts a fleet of stock vLLM servers on the sleeping executor."""

import contextlib
import json
import tempfile
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.routers.language import write_model
from benchmarks.routers.processes import running
from benchmarks.routers.scenarios import MODEL, Fleet
from tests.engines.vllm import ON_LOOPBACK
from tests.support.process import get, wait_for
from tests.support.rig import free_port

START_UP_S = 300

# The limits on a step are vLLM's defaults for these GPUs.
_FLAGS = (
    f"--served-model-name {MODEL} --host 127.0.0.1 --enforce-eager --disable-uvicorn-access-log "
    "--block-size 16 --max-num-seqs 1024 --max-num-batched-tokens 8192 "
    "--distributed-executor-backend benchmarks.routers.executor.SleepingExecutor "
    "--middleware benchmarks.routers.executor.CacheReset"
)
_ENV = ON_LOOPBACK | {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
# With this endpoint, vLLM binds a free port at `VLLM_HOST_IP` alone.
_KV_EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}


@dataclass
class Server:
    url: str
    process: Popen[bytes]
    log: Path

    def kv_event_source(self) -> str:
        (rank,) = json.loads(get(f"{self.url}/kv_event_sources")).values()
        return str(rank["endpoint"])

    def metrics(self) -> dict[str, float]:
        """Returns the sum of each series over its labels."""
        totals: defaultdict[str, float] = defaultdict(float)
        for family in text_string_to_metric_families(get(f"{self.url}/metrics")):
            for sample in family.samples:
                totals[sample.name] += sample.value
        return dict(totals)

    def reset(self) -> None:
        """Waits until it is up and has no requests left, and then empties its prefix cache."""
        wait_for(self._has_reset, START_UP_S)

    def _has_reset(self) -> bool:
        if self.process.poll() is not None:
            raise SystemExit(f"vLLM has exited:\n{self.log.read_text()}")
        metrics = self.metrics()
        if metrics["vllm:num_requests_running"] or metrics["vllm:num_requests_waiting"]:
            return False
        with urllib.request.urlopen(f"{self.url}/reset_prefix_cache", b"", timeout=5):
            return True


@contextlib.contextmanager
def serving(vllm: str, fleet: Fleet) -> Iterator[list[Server]]:
    """Yields the servers as soon as they are launched. `Server.reset` waits for them."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_model(folder)
        command = [vllm, "serve", str(folder), *_FLAGS.split(), "--scheduling-policy", fleet.policy]
        if fleet.kv_events:
            # Events name blocks of tokens, so a router must ask vLLM to render a prompt as tokens.
            command += ["--kv-events-config", json.dumps(_KV_EVENTS), "--enable-scale-out"]
        servers = []
        for engine in fleet.engines:
            port = free_port()
            log = folder / f"{port}.log"
            env = _ENV | {"BENCHMARK_ENGINE": engine, "VLLM_RPC_BASE_PATH": str(folder)}
            process = stack.enter_context(running([*command, "--port", str(port)], log, **env))
            servers.append(Server(f"http://127.0.0.1:{port}", process, log))
        yield servers
