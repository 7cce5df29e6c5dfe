"""Chat beside a flood on emulated fleets: Laneway, a static split and round robin.

The figures are means over seeds, and are the same on every machine.
"""

from statistics import mean

from laneway.config.schema import Config
from laneway.tools.simulation.catalog import device_models
from laneway.tools.simulation.run import POLICIES, Run, Scenario
from laneway.tools.simulation.summary import Summary, summarize
from laneway.tools.simulation.traffic import GENERATORS

SECONDS, WARM_UP_S, SEEDS = 140, 20, (101, 202, 303)
GROQ = {"adapter": "groq", "price": {"input_per_mtok": 0.59, "output_per_mtok": 0.79}}
# The fleet, the traffic, its chats a second, and the bulk calls kept open.
CASES = (
    ("gpu gpu tpu lpu", "steady", 5, 400),
    ("gpu gpu tpu lpu", "bursty", 5, 400),
    ("gpu gpu tpu lpu", "bursty", 7, 400),
    ("gpu gpu lpu", "steady", 5, 400),
    ("gpu", "steady", 1.5, 200),
    ("lpu", "steady", 2, 100),
    ("gpu gpu gpu gpu", "agents", 10, 0),
)


def play(fleet: str, traffic: str, per_s: float, bulk: int, policy: str, seed: int) -> Summary:
    backends = [
        {"name": f"b{n}", "hardware": kind, "url": "https://unused", "models": ["m"]}
        | (GROQ if kind == "lpu" else {"adapter": "vllm"})
        for n, kind in enumerate(fleet.split())
    ]
    config = Config.model_validate({"backends": backends})
    trace = GENERATORS[traffic](per_s, SECONDS, seed)
    run = Run(
        Scenario(config, device_models(config), trace, bulk, WARM_UP_S, seed), POLICIES[policy]
    )
    run.play()
    return summarize(run)


def cell(summaries: list[Summary]) -> str:
    on_target = mean(summary.classes["interactive"].on_target for summary in summaries)
    bulk = mean(summary.bulk_tokens_per_s for summary in summaries)
    dollars = mean(summary.provider_dollars_per_hour for summary in summaries)
    return f"{on_target:.1%}, {bulk:,.0f}, ${dollars:.0f}"


if __name__ == "__main__":
    print("| fleet | chat | " + " | ".join(POLICIES) + " |\n" + "|---" * (2 + len(POLICIES)) + "|")
    for case in CASES:
        cells = [cell([play(*case, policy, seed) for seed in SEEDS]) for policy in POLICIES]
        print(f"| {case[0]} | {case[1]}, {case[2]}/s | {' | '.join(cells)} |", flush=True)
