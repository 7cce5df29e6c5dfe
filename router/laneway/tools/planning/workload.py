"""The traffic that every candidate is given: a trace's live requests, and paced bulk work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from laneway.core.errors import SetupError
from laneway.tools.planning.prices import PriceList
from laneway.tools.simulation.run import warm_up_for
from laneway.tools.simulation.traffic import MAX_REQUESTS, Arrival, bulk_work

# Extra bulk work is offered, so that calls that straddle the ends of the measured period do not
# fail a fleet that keeps up. The extra is this share, plus the tokens of two of the largest calls.
BULK_SURPLUS = 0.05
_STRADDLING_TOKENS = 18_000


@dataclass(frozen=True)
class Workload:
    live: Sequence[Arrival]
    bulk: Sequence[Arrival]
    seconds: float
    warm_up_s: float
    seed: int
    #: The trace's requests with no target. The price list says how much bulk work there is.
    left_out: int

    @property
    def measured(self) -> list[Arrival]:
        return [arrival for arrival in self.live if arrival.at >= self.warm_up_s]


def build_workload(trace: Sequence[Arrival], price_list: PriceList, seed: int) -> Workload:
    named = (replace(a, model="", latency_class=a.latency_class or "interactive") for a in trace)
    live = [arrival for arrival in named if price_list.classes[arrival.latency_class].ttft_s]
    if not live or not live[-1].at:
        raise SetupError("the trace has too few requests in a class with a `ttft` to plan for")
    seconds = live[-1].at
    warm_up_s = warm_up_for(seconds)
    bulk: list[Arrival] = []
    if needed := price_list.bulk_tokens_per_s:
        tokens_per_s = needed * (1 + BULK_SURPLUS) + _STRADDLING_TOKENS / (seconds - warm_up_s)
        at, calls = 0.0, bulk_work(seed)
        while at < seconds:
            call = next(calls)
            bulk.append(replace(call, at=at))
            at += (call.prompt_tokens + call.reply_tokens) / tokens_per_s
            if len(live) + len(bulk) > MAX_REQUESTS:
                raise SetupError(
                    f"with the bulk work there are over {MAX_REQUESTS:,} requests; lower --seconds"
                )
    return Workload(live, bulk, seconds, warm_up_s, seed, len(trace) - len(live))
