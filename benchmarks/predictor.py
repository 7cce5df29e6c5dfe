"""How well TTFT is predicted on a real engine. Usage: predictor.py URL_OF_VLLM [SECONDS]

A gateway that has been told nothing about the engine is sent prompts of mixed length, a third of
them repeats, which overlap now and then. The peer predicts the mean of the TTFTs seen so far.
"""

import asyncio
import logging
import random
import statistics
import sys
import time

import uvloop

from laneway.client import AsyncClient, GenerateRequest, Message
from laneway.config.schema import Config
from laneway.gateway import Gateway

CALLERS = 2
UNCOUNTED = 15
WORDS = ("river", "stone", "bread", "light", "train", "apple", "cloud", "music", "paper", "green")


class Samples(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.pairs: list[tuple[float, float]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if "ttft_ms" in (fields := vars(record)):
            self.pairs.append((fields["predicted_ttft_ms"], fields["ttft_ms"]))


async def caller(client: AsyncClient, model: str, seed: int, until: float) -> None:
    dice, text = random.Random(seed + time.time()), ""
    while time.monotonic() < until:
        if not text or dice.random() > 1 / 3:
            text = " ".join(dice.choices(WORDS, k=int(2 ** dice.uniform(4, 10))))
        message = Message(role="user", content=f"{text}\nTell a story about these.")
        await client.generate_unary(GenerateRequest(model=model, messages=[message], max_tokens=12))
        await asyncio.sleep(dice.expovariate(1))


async def main(url: str, seconds: float) -> None:
    samples, log = Samples(), logging.getLogger("laneway.telemetry")
    log.setLevel(logging.INFO)
    log.addHandler(samples)
    config = {
        "listen": dict.fromkeys(("grpc", "http", "admin"), "127.0.0.1:0"),
        "backends": [{"name": "vllm", "adapter": "vllm", "url": url}],
        "classes": {"standard": {"ttft": "60s", "tpot": "5s"}},
    }
    gateway = Gateway(Config.model_validate(config))
    async with gateway.running(), AsyncClient(str(gateway.addresses["grpc"])) as client:
        await gateway.probed()
        model, until = (await client.list_models())[0].name, time.monotonic() + seconds
        await asyncio.gather(*(caller(client, model, n, until) for n in range(CALLERS)))

    seen = [observed for _, observed in samples.pairs]
    print(f"{len(seen)} requests, less {UNCOUNTED}; TTFT {min(seen):.0f} to {max(seen):.0f} ms")
    running_mean = [(statistics.mean(seen[:n] or [0]), seen[n]) for n in range(len(seen))]
    for name, pairs in (("laneway", samples.pairs), ("running mean", running_mean)):
        errors = [abs(predicted / observed - 1) for predicted, observed in pairs[UNCOUNTED:]]
        deciles = statistics.quantiles(errors, n=10)
        print(f"{name}: median error {deciles[4]:.0%}, 90th percentile {deciles[8]:.0%}")


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], float(sys.argv[2]) if len(sys.argv) > 2 else 120))
