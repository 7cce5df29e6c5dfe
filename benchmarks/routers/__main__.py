"""Laneway beside SMG and vllm-router, in front of real vLLM servers that sleep for GPU step times.

The gateways run one after another, and a seed takes about 17 minutes. A cell is the median over the
seeds, then their range. If the host has little idle CPU, the figures measure the host.
"""

import argparse
import json
import os
import shutil
import signal
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path

from benchmarks.peers import PEERS, install
from benchmarks.routers.engines import serving
from benchmarks.routers.gateways import GATEWAYS
from benchmarks.routers.plot import draw
from benchmarks.routers.report import Record, by_scenario, summary, table
from benchmarks.routers.run import run
from benchmarks.routers.scenarios import SCENARIOS


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.routers", description=__doc__)
    add = parser.add_argument
    add("--scenario", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    add("--gateway", nargs="+", choices=GATEWAYS, default=list(GATEWAYS))
    add("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="SEED", help="default: 1 2 3")
    add("--seconds", nargs=2, type=float, metavar=("WARM_UP", "MEASURED"), help="for a trial run")
    add("--output", type=Path, metavar="FILE", help="append a JSON line for each run")
    add("--input", type=Path, metavar="FILE", help="run nothing, and report an earlier output")
    add("--plot", type=Path, metavar="FILE", help="such as docs/benchmark.png")
    options = parser.parse_args()
    options.vllm = shutil.which(os.environ.get("VLLM", ".venv-vllm/bin/vllm"))
    if options.seconds and min(options.seconds) < 1:
        parser.error("--seconds must be at least 1")
    if options.input and not options.input.is_file():
        parser.error(f"{options.input} is not a file")
    if not (options.input or options.vllm):
        parser.error("vLLM was not found: run `make benchmark`, or set VLLM to its program")
    return options


def measure(options: argparse.Namespace) -> Generator[Record, None, None]:
    for peer in PEERS.keys() & options.gateway:
        install(peer)
    scenarios = [SCENARIOS[name] for name in options.scenario]
    if options.seconds:
        warm_up_s, measured_s = options.seconds
        scenarios = [replace(s, warm_up_s=warm_up_s, measured_s=measured_s) for s in scenarios]
    for fleet, sharing in groupby(scenarios, lambda scenario: scenario.fleet):
        print(f"Starting vLLM as {' and '.join(fleet.engines)}.", file=sys.stderr)
        with serving(options.vllm, fleet) as servers:
            for scenario, seed, gateway in product(sharing, options.seeds, options.gateway):
                figures = run(scenario, servers, gateway, seed)
                yield {"scenario": scenario.name, "gateway": gateway, "seed": seed} | figures


def measure_and_save(options: argparse.Namespace) -> list[Record]:
    records = []
    with (
        (options.output or Path(os.devnull)).open("a") as output,
        closing(measure(options)) as runs,
    ):
        for record in runs:
            records.append(record)
            print(json.dumps(record), file=output, flush=True)
            print(summary(record), file=sys.stderr)
    return records


def main() -> None:
    options = parse_options()
    if options.input:
        records = [json.loads(line) for line in options.input.read_text().splitlines()]
    else:
        records = measure_and_save(options)
    results = by_scenario(records)
    for name, by_gateway in results.items():
        print(table(SCENARIOS[name], by_gateway), end="\n\n", flush=True)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    # Each of these unwinds the `with` blocks that end the servers, as Ctrl-C does.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
