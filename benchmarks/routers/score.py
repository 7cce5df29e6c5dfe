"""What a caller saw of each call, and the figures of a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from benchmarks.routers.language import reply
from benchmarks.routers.scenarios import TPOT_S
from laneway.tools.simulation.traffic import Arrival


@dataclass
class Call:
    arrival: Arrival
    sent_at: float
    text: str = ""
    #: When each token came.
    token_times: list[float] = field(default_factory=list)
    #: An open call was cut off by the end of the run, at `ended_at`.
    outcome: Literal["open", "whole", "failed"] = "open"
    ended_at: float = math.inf

    def receive(self, text: str, now: float) -> None:
        self.text += text
        self.token_times += [now] * text.count(" ")

    def end(self, now: float) -> None:
        is_whole = self.text == reply(self.arrival.reply_tokens)
        self.outcome, self.ended_at = "whole" if is_whole else "failed", now

    def cut_off(self, now: float) -> None:
        is_right = reply(self.arrival.reply_tokens).startswith(self.text)
        self.outcome, self.ended_at = "open" if is_right else "failed", now

    @property
    def waited_until(self) -> float:
        """When its first token came or, if none did, when the call ended."""
        return self.token_times[0] if self.token_times else self.ended_at

    def is_on_target(self, ttft_s: float) -> bool:
        """Whether token n came by `ttft + (n - 1) * tpot`. An open call must not be overdue."""
        if self.outcome == "failed" or not self.token_times:
            return False
        times = [*self.token_times, self.ended_at] if self.outcome == "open" else self.token_times
        return all(at <= self.sent_at + ttft_s + n * TPOT_S for n, at in enumerate(times))


def score(calls: list[Call], ttft_s: float, start: float, end: float) -> dict[str, float]:
    """Times the streams that were sent in the window, and counts the work that ended in it.

    The longest wait and the failures also cover calls from the warm-up that were still open, so
    that a gateway cannot hide a call by holding it for the whole window.
    """
    overlapping = [call for call in calls if call.sent_at < end and call.ended_at >= start]
    streams = [call for call in overlapping if call.arrival.streaming]
    timed = [call for call in streams if call.sent_at >= start]
    ttfts_s = [
        call.waited_until - call.sent_at
        for call in timed
        if call.token_times or call.outcome == "open"
    ]
    waits_s = [call.waited_until - call.sent_at for call in streams if call.waited_until >= start]
    done = [call.arrival for call in overlapping if call.outcome == "whole" and call.ended_at < end]
    bulk_tokens = sum(each.prompt_tokens + each.reply_tokens for each in done if not each.streaming)
    return {
        "on_target": 100 * sum(call.is_on_target(ttft_s) for call in timed) / max(1, len(timed)),
        "ttft_p50": 1e3 * _percentile(ttfts_s, 50),
        "ttft_p99": 1e3 * _percentile(ttfts_s, 99),
        "ttft_max": 1e3 * max(waits_s, default=math.nan),
        "failed": sum(call.outcome == "failed" for call in overlapping),
        "bulk": bulk_tokens / (end - start),
        "turns": sum(bool(each.session) for each in done),
    }


def _percentile(values: Sequence[float], rank: int) -> float:
    return sorted(values)[len(values) * rank // 100] if values else math.nan
