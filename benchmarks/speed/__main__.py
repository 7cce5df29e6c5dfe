"""What the gateway itself costs, beside vllm-router. Linux only; about ten minutes for all."""

import argparse
import os
import resource

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ["no_proxy"] = "127.0.0.1"

import gc

import uvloop

from benchmarks.peers import PEERS, install
from benchmarks.speed.gateways import NAMES, stand
from benchmarks.speed.measures import MEASURES, Figures


async def measure(name: str, gateway: str) -> Figures:
    gc.collect()
    async with stand(gateway) as running:
        return await MEASURES[name](running)


def cell(value: float | None, peers: float | None) -> str:
    if value is None:
        return ""
    shown = f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 10 else f"{value:.0f}"
    return f"{shown} ({value / peers:.2f}x)" if peers else shown


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--measure", action="append", choices=MEASURES)
    parser.add_argument("--gateway", action="append", choices=NAMES)
    arguments = parser.parse_args()
    gateways = arguments.gateway or NAMES[:3]
    peer = next((name for name in gateways if name in PEERS), "")
    for name in PEERS.keys() & gateways:
        install(name)
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    gc.disable()  # The callers' own pauses would be blamed on the gateway.
    print("| |", " | ".join(gateways), f"|\n{'|---' * (len(gateways) + 1)}|")
    for name in arguments.measure or MEASURES:
        figures = {gateway: uvloop.run(measure(name, gateway)) for gateway in gateways}
        for row in dict.fromkeys(row for each in figures.values() for row in each):
            peers = figures.get(peer, {}).get(row)
            cells = [cell(figures[g].get(row), None if g == peer else peers) for g in gateways]
            print(f"| {row} |", " | ".join(cells), "|", flush=True)


main()
