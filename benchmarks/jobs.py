"""Batch jobs against an engine that answers at once.

The peer is the same gateway, sent the same number of requests by 64 callers of its HTTP server.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path
from time import monotonic

import psutil
import uvloop

from benchmarks.speed.clients import HttpClient, messages
from benchmarks.speed.measures import WARM_UP_S, ask, p99
from tests.support.postgres import running_postgres
from tests.support.process import LANEWAY, serving, started
from tests.support.rig import free_port

UPLOAD = """
import openai, sys, time
client = openai.OpenAI(base_url=sys.argv[1], api_key="-")
file = client.files.create(file=open(sys.argv[2], "rb"), purpose="batch")
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
while client.batches.retrieve(batch.id).status == "validating":
    time.sleep(0.2)
client.batches.cancel(batch.id)
"""


def write_lines(path: Path, count: int, prompt_tokens: int) -> Path:
    with path.open("w") as file:
        for number in range(count):
            body = {"model": "m", "messages": messages(1, 1, prompt_tokens)}
            print(json.dumps({"custom_id": f"line-{number}", "body": body}), file=file)
    return path


async def direct_rate(client: HttpClient) -> float:
    async def caller() -> None:
        for _ in range(200):
            while not (await ask(client, latency_class="batch")).tokens:
                await asyncio.sleep(0.05)

    began = monotonic()
    await asyncio.gather(*(caller() for _ in range(64)))
    return 64 * 200 / (monotonic() - began)


async def beside_chat(client: HttpClient, gateway: psutil.Process, *command: object) -> str:
    """Runs the command, and meanwhile notes chat's TTFT and the gateway's memory."""
    ttfts, peak = [], 0
    with started(*command) as process:
        while process.poll() is None:
            chat = await ask(client)
            ttfts.append(chat.ttft_s * 1e3 if chat.tokens else float("inf"))
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, *(p.memory_info().rss for p in (gateway, *gateway.children())))
            await asyncio.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"the client ended with status {process.returncode}")
    chat = f"{statistics.median(ttfts):.1f} ms, {p99(ttfts):.0f} ms, {max(ttfts):.0f} ms"
    return f"{peak / 1e6:.0f} MB | {chat}"


async def measure(
    folder: Path, gateway: psutil.Process, listen: dict[str, str], counts: list[int]
) -> None:
    client = HttpClient(int(listen["http"].partition(":")[2]))
    await asyncio.sleep(WARM_UP_S)
    peer = await direct_rate(client)
    print("| work | seconds | lines a second | peak memory | chat TTFT: median, p99, worst |")
    print(f"|---|---|---|---|---|\n| Direct calls | | {peer:,.0f} | | |")
    for count in counts:
        file, out = write_lines(folder / "in.jsonl", count, 64), folder / "out.jsonl"
        began, command = monotonic(), [LANEWAY, "batch", file, "-o", out, "--overwrite"]
        rest = await beside_chat(client, gateway, *command, "--address", listen["grpc"])
        rate = count / (seconds := monotonic() - began)
        with out.open() as results:
            assert [json.loads(r)["custom_id"] for r in results] == [
                f"line-{n}" for n in range(count)
            ]
        print(f"| {count:,} lines | {seconds:.0f} | {rate:,.0f} ({rate / peer:.2f}x) | {rest} |")
    file, began = write_lines(folder / "in.jsonl", 50_000, 950), monotonic()
    url = f"http://{listen['http']}/v1"
    rest = await beside_chat(client, gateway, sys.executable, "-c", UPLOAD, url, file)
    size = f"{file.stat().st_size / 1e6:.0f} MB"
    print(f"| Uploading and reading {size} | {monotonic() - began:.0f} | | {rest} |")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.jobs", description=__doc__)
    parser.add_argument("lines", type=int, nargs="*", default=[50_000, 500_000])
    parser.add_argument("--postgres", action="store_true")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        state = str(folder / "state")
        if arguments.postgres:
            state = stack.enter_context(running_postgres()).new_database()
        stack.enter_context(started(sys.executable, "-m", "benchmarks.speed.engine", port))
        backend = {"name": "a", "adapter": "vllm", "url": f"http://127.0.0.1:{port}"}
        process, listen = stack.enter_context(serving(folder, backend, state=state))
        uvloop.run(measure(folder, psutil.Process(process.pid), listen, arguments.lines))


if __name__ == "__main__":
    main()
