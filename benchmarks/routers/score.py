"""What a caller saw of each call, and the figures of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from laneway.core.settings import LatencyClass
from laneway.core.target import is_on_target
from laneway.simulation.traffic import Arrival


@dataclass
class Call:
    arrival: Arrival
    sent_at: float
    #: When each token came.
    token_times: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    #: An open call was cut off by the end of the run, at `ended_at`.
    outcome: Literal["open", "whole", "failed"] = "open"
    ended_at: float = math.inf


def percentile(values: Sequence[float], rank: int) -> float:
    return sorted(values)[len(values) * rank // 100] if values else math.nan


def on_target(call: Call, target: LatencyClass) -> bool:
    """Whether every token came in time. An open call must have begun, and not be overdue."""
    if call.outcome == "failed" or not call.token_times:
        return False
    times = [*call.token_times, call.ended_at] if call.outcome == "open" else call.token_times
    due_at = call.sent_at + target.ttft_for(call.arrival.prompt_tokens)
    return is_on_target(times, len(times), due_at, target.tpot_s, streamed=True)


def score(calls: list[Call], target: LatencyClass, start: float, end: float) -> dict[str, float]:
    """Times the streams that were sent in the window, and counts the work that ended in it."""
    sent = [call for call in calls if start <= call.sent_at < end]
    timed = [call for call in sent if call.arrival.streaming]
    # A call with no token yet has taken at least as long as it has waited.
    ttfts_s = [
        min(call.token_times, default=call.ended_at) - call.sent_at
        for call in timed
        if call.token_times or call.outcome == "open"
    ]
    done = [call for call in calls if call.outcome == "whole" and start <= call.ended_at < end]
    bulk = [call.arrival for call in done if not call.arrival.streaming]
    turns = [call for call in done if call.arrival.session]
    prompt_tokens = sum(call.arrival.prompt_tokens for call in turns)
    return {
        "on_target": 100 * sum(on_target(call, target) for call in timed) / max(1, len(timed)),
        "ttft_p50": 1e3 * percentile(ttfts_s, 50),
        "ttft_p99": 1e3 * percentile(ttfts_s, 99),
        "failed": sum(call.outcome == "failed" for call in sent),
        "bulk": sum(each.prompt_tokens + each.reply_tokens for each in bulk) / (end - start),
        "turns": len(turns),
        "cached": 100 * sum(call.cached_tokens for call in turns) / max(1, prompt_tokens),
    }
