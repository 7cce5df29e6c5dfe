"""A whole gateway in one process: chat streams on one embedded engine, a batch job on another."""

import asyncio
import json
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import uvloop
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from rich.table import Table

from laneway.cli.chat import ask
from laneway.cli.text import one_line
from laneway.client import AsyncClient, Client, GenerateRequest, JobSpec
from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.core.fetch import fetch
from laneway.gateway import Gateway
from laneway.telemetry.logs import configure_logging
from laneway.v1.jobs_pb2 import BatchResult

_QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue? Answer briefly.",
    "Write one sentence about a lighthouse.",
    "Name three fruits.",
)
_TOPICS = ("rivers", "bread", "the moon", "trains", "chess", "volcanoes", "bees", "maps")


def run_demo() -> None:
    configure_logging("warning")
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(_demonstrate(Console(highlight=False, markup=False), Path(folder)))


def _config(state: Path) -> Config:
    threads = max(1, min(4, (os.cpu_count() or 2) // 2))
    engine = {"adapter": "local", "slots": 1, "threads": threads}
    return Config.model_validate(
        {
            "listen": dict.fromkeys(("grpc", "http", "admin"), "127.0.0.1:0"),
            "state": str(state),
            "backends": [
                {"name": "stand-in-lpu", "hardware": "lpu", **engine},
                {"name": "stand-in-gpu", "hardware": "gpu", **engine},
            ],
            # The default targets are for accelerators; these are what a CPU core can keep.
            # With no spill, each class stays on its own engine however slow this machine is.
            "classes": {"interactive": {"ttft": "2s", "tpot": "150ms", "spill": []}},
        }
    )


async def _demonstrate(console: Console, folder: Path) -> None:
    console.print(
        "Two real SmolLM2-135M engines run inside one gateway. Both are on this machine's CPU, "
        "standing in for an LPU and a GPU: the routing is real, and the speeds are a CPU's.\n"
        "Loading the model (a 270 MB download, the first time)..."
    )
    gateway = Gateway(_config(folder))
    async with gateway.running():
        await gateway.probed()
        address = str(gateway.addresses["grpc"])
        async with AsyncClient(address) as client:
            prompts = folder / "bulk.txt"
            prompts.write_text("".join(f"Write a paragraph about {each}.\n" for each in _TOPICS))
            spec = JobSpec()
            spec.batch.parameters["max_tokens"] = 24
            job = await client.create_job(prompts, spec)
            console.print(
                f"\nA job of {len(_TOPICS)} prompts now fills the batch class. Meanwhile:"
            )
            for question in _QUESTIONS:
                console.print(f"\n> {question}", style="bold")
                await asyncio.to_thread(_chat, address, question)
            console.print("\nThe job's results, as they are stored:", style="bold")
            async for result in client.read_results(job.id):
                console.print(_summary(result), no_wrap=True, overflow="ellipsis")
        console.print()
        metrics = await asyncio.to_thread(fetch, f"http://{gateway.addresses['admin']}/metrics", 10)
        console.print(_table(metrics.text()))
        console.print("Batch TTFT includes its wait in the gateway's queue.")


def _chat(address: str, question: str) -> None:
    with Client(address) as client:
        ask(client, GenerateRequest(model="smol", max_tokens=60, temperature=0), question)


def _summary(result: BatchResult) -> str:
    line = json.loads(result.output_json)
    if not result.succeeded:
        raise SetupError(f"the demo's job failed on {line['error']['message']}")
    text = line["response"]["body"]["choices"][0]["message"]["content"]
    return f"{result.custom_id:<11}{result.backend}: {one_line(text)}"


def _table(exposition: str) -> Table:
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            name = sample.name.removeprefix("laneway_time_to_first_token_seconds_")
            if name in ("sum", "count"):
                rows[sample.labels["class"], sample.labels["backend"]][name] = sample.value
    table = Table("class", "went to", "requests", "mean TTFT", title="Read from /metrics")
    for (class_name, backend), row in sorted(rows.items(), reverse=True):
        mean_ms = row["sum"] / row["count"] * 1e3
        table.add_row(class_name, f"{backend} (a CPU)", f"{row['count']:.0f}", f"{mean_ms:,.0f} ms")
    return table
