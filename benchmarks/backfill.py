"""How full a job keeps two emulated GPUs. Usage: python -m benchmarks.backfill

The peer is a script that keeps 400 of the same requests open, through a gateway of its own.
"""

import asyncio
import json
import logging
import random
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

from laneway.client import AsyncClient, GenerateRequest
from laneway.config.schema import Config
from laneway.gateway import Gateway
from laneway.tools.fleet_demo.emulator import EmulatedAdapter
from laneway.tools.fleet_demo.prompts import write_prompt
from laneway.tools.simulation.catalog import device_models
from laneway.tools.simulation.traffic import Arrival
from tests.support.rig import ANY_PORTS

WARM_UP_S, SECONDS, OPEN_CALLS = 30, 90, 400

dice = random.Random(0)
PROMPTS = [
    write_prompt(Arrival(0, dice.randint(200, 2000), dice.randint(50, 400))) for _ in range(6000)
]


async def as_job(client: AsyncClient, folder: Path) -> None:
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    await client.create_job(folder / "in.jsonl")


async def as_flood(client: AsyncClient, _: Path) -> None:
    async def caller() -> None:
        for prompt in unsent:
            messages = [{"role": "user", "content": prompt}]
            await client.generate_unary(
                GenerateRequest(model="m", messages=messages, latency_class="batch")
            )

    unsent = iter(PROMPTS)
    await asyncio.gather(*(caller() for _ in range(OPEN_CALLS)))


async def tokens_per_s(offer: Callable[[AsyncClient, Path], Awaitable[None]]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        gpus = [
            {"name": name, "adapter": "vllm", "url": "127.0.0.1", "models": "m"} for name in "ab"
        ]
        config = Config.model_validate({"listen": ANY_PORTS, "state": folder, "backends": gpus})
        models = device_models(config)
        gateway = Gateway(config, lambda each: EmulatedAdapter(models[each.name], hosted=False))
        async with gateway.running(), AsyncClient(str(gateway.addresses["grpc"])) as client:
            await gateway.probed()
            offering, counts = asyncio.create_task(offer(client, Path(folder))), []
            for seconds in (WARM_UP_S, SECONDS):
                await asyncio.sleep(seconds)
                counts.append(
                    sum(
                        each.endpoints[0].tokens_done
                        for each in gateway.scheduler.backends.values()
                    )
                )
            offering.cancel()
    return (counts[1] - counts[0]) / SECONDS


async def main() -> None:
    job, flood = await asyncio.gather(tokens_per_s(as_job), tokens_per_s(as_flood))
    print(f"A job: {job:,.0f} tokens a second, {job / flood:.0%} of a flood's {flood:,.0f}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # Each call that the end cuts off would be logged.
    uvloop.run(main())
