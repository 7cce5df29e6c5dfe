"""Laneway beside SMG and vllm-router, in real time, on emulated servers.

The gateways of a run go side by side, each with its own fleet and callers. A cell is the median
over the runs, then their range. If the harness's lag is over about 20 ms, it was short of CPU.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.peers import PEERS, install
from benchmarks.routers.gateways import GATEWAYS
from benchmarks.routers.plot import draw
from benchmarks.routers.report import Results, table
from benchmarks.routers.run import run
from benchmarks.routers.scenarios import SCENARIOS, Scenario


def compare(scenario: Scenario, gateways: list[str], runs: int, seconds: float) -> Results:
    results: Results = {gateway: [] for gateway in gateways}
    for seed in range(1, runs + 1):
        print(f"{scenario.name}: run {seed} of {runs}", file=sys.stderr)
        with ProcessPoolExecutor(len(results)) as pool:
            futures = {name: pool.submit(run, scenario, name, seed, seconds) for name in results}
        for name, future in futures.items():
            results[name].append(future.result())
    return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.routers", description=__doc__)
    parser.add_argument("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--gateway", nargs="+", choices=GATEWAYS, default=list(GATEWAYS))
    parser.add_argument("--runs", type=int, default=3, help="each has its own seed (3)")
    parser.add_argument("--seconds", type=float, default=45, help="counted, after warm-up (45)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="such as docs/benchmark.png")
    options = parser.parse_args()
    if options.runs < 1 or options.seconds < 1:
        parser.error("--runs and --seconds must be at least 1")
    for peer in PEERS.keys() & options.gateway:
        install(peer)
    results = {}
    for name in options.scenario:
        results[name] = compare(SCENARIOS[name], options.gateway, options.runs, options.seconds)
        print(table(SCENARIOS[name], results[name]), end="\n\n", flush=True)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
