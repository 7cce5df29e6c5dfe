"""The figures of one run."""

import bisect
import statistics
from collections import Counter

from msgspec import Struct

from laneway.core.target import is_on_target
from laneway.tools.simulation.routers import SimRequest
from laneway.tools.simulation.run import Run

_PERCENTILES = (50, 90, 99)


class ClassSummary(Struct):
    requests: int
    #: Shares of all its requests, so one that was refused or never finished counts against them.
    on_target: float
    finished: float
    ttft_ms: dict[str, int]
    backends: dict[str, int]
    #: The number of requests that each model answered.
    models: dict[str, int]
    #: The share of finished requests' prompt tokens that were cached.
    cached: float
    #: The part of that share which came from host memory.
    reloaded: float


class Summary(Struct):
    #: The classes that have a target.
    classes: dict[str, ClassSummary]
    #: Prompt and reply tokens of the classes with no target. A stopped attempt counts for nothing.
    bulk_tokens_per_s: int
    provider_dollars_per_hour: float
    total_dollars_per_hour: float
    preemptions: int
    hedges: int
    #: Retries and continuations after a backend failed.
    failovers: int
    rate_limited: int
    median_ttft_error: float | None


def measured(run: Run) -> list[SimRequest]:
    return [request for request in run.requests if request.arrived_at >= run.scenario.warm_up_s]


def ttft_s(request: SimRequest) -> float:
    return request.arrivals[0] - request.arrived_at


def on_target(request: SimRequest) -> bool:
    arrival, target = request.arrival, request.verdict.target
    due_at = request.arrived_at + target.ttft_for(arrival.prompt_tokens)
    return request.outcome == "finished" and is_on_target(
        request.arrivals, arrival.reply_tokens, due_at, target.tpot_s, arrival.streaming
    )


def summarize(run: Run) -> Summary:
    scenario, requests = run.scenario, measured(run)
    start, end = scenario.warm_up_s, scenario.seconds
    bulk_tokens = 0
    for request in run.requests:
        if not request.verdict.target.ttft_s and (times := request.arrivals):
            bulk_tokens += request.arrival.prompt_tokens if start <= times[0] < end else 0
            bulk_tokens += bisect.bisect_left(times, end) - bisect.bisect_left(times, start)
    errors = [
        abs(request.predicted_ttft_s / (request.arrivals[0] - request.started_at) - 1)
        for request in requests
        if request.predicted_ttft_s and request.arrivals and not request.earlier_arrivals
    ]
    dollars = sum(dollars for at, dollars in run.router.bills if start <= at < end)
    provider = dollars * 3600 / (end - start)
    rent = sum(backend.price.per_hour for backend in scenario.config.backends)
    return Summary(
        classes={
            name: _summarize_class(own)
            for name, target in scenario.config.classes.items()
            if target.ttft_s and (own := [t for t in requests if t.verdict.latency_class == name])
        },
        bulk_tokens_per_s=round(bulk_tokens / (end - start)),
        provider_dollars_per_hour=round(provider, 2),
        total_dollars_per_hour=round(provider + rent, 2),
        preemptions=sum(request.preemptions for request in requests),
        hedges=sum(request.hedges for request in requests),
        failovers=sum(request.failovers for request in requests),
        rate_limited=run.router.throttled,
        median_ttft_error=round(statistics.median(errors), 3) if errors else None,
    )


def _summarize_class(requests: list[SimRequest]) -> ClassSummary:
    finished = [request for request in requests if request.outcome == "finished"]
    times = sorted(map(ttft_s, finished))
    prompt_tokens = sum(request.arrival.prompt_tokens for request in finished)
    return ClassSummary(
        requests=len(requests),
        on_target=round(sum(map(on_target, requests)) / len(requests), 4),
        finished=round(len(finished) / len(requests), 4),
        ttft_ms={f"p{p}": round(times[len(times) * p // 100] * 1e3) for p in _PERCENTILES if times},
        backends=dict(sorted(Counter(request.backend for request in finished).items())),
        models=dict(sorted(Counter(request.arrival.model for request in finished).items())),
        cached=round(sum(each.cached_tokens for each in finished) / max(1, prompt_tokens), 4),
        reloaded=round(sum(each.reloaded_tokens for each in finished) / max(1, prompt_tokens), 4),
    )
