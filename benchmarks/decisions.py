"""How long one scheduling decision takes, beside a least-loaded pick over the same backends.

A decision is `submit` and `decide` for a chat request, on a fleet that is serving streams, while
bulk work waits behind full backends. The second table is for an agent's turn, among live sessions.
"""

import math
import random
import statistics
import time

from laneway.config.schema import Config
from laneway.core.attempt import AttemptOutcome
from laneway.core.settings import BackendSettings
from laneway.policy.tiers import find_tiers
from laneway.scheduling.scheduler import Scheduler
from laneway.scheduling.state.backend import Listing
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.prefixes import hash_prefixes
from laneway.scheduling.state.queued import Lease, QueuedRequest
from tests.support.sessions import Agents

DECISIONS = 1000
STREAMS_A_BACKEND = 30
TURN_TOKENS = 30_000


def measure(backend_count: int, waiting: int) -> tuple[float, float, float]:
    """The median and the 99th percentile in microseconds, and the peer's median."""
    backends = [
        BackendSettings(name=f"b{n}", adapter="vllm", hardware="gpu" if n % 2 else "tpu")
        for n in range(backend_count)
    ]
    classes = Config.model_validate(
        {"backends": [{"name": "a", "adapter": "vllm", "url": "a"}]}
    ).classes
    # The streams that it opens never get another token, so they are promised a slow pace.
    classes["interactive"] = classes["interactive"].model_copy(update={"tpot_s": 1e6})
    scheduler, dice, now, deployments = Scheduler(), random.Random(0), 0.0, []
    for backend in backends:
        scheduler.configure(backend)
        deployments += scheduler.deploy(backend.name, {"m": Listing()}).values()
        scheduler.set_health(
            backend.name, "", slots=STREAMS_A_BACKEND * (1 + (backend.hardware == "tpu"))
        )
    routing = {name: Eligible(*find_tiers(each, (), deployments)) for name, each in classes.items()}

    def queued(name: str) -> QueuedRequest:
        prompt = dice.randbytes(dice.randint(400, 8000))
        return QueuedRequest(
            class_name=name,
            latency_class=classes[name],
            eligible=routing[name],
            arrived_at=now,
            prompt_bytes=len(prompt),
            prefixes=hash_prefixes(prompt, ("", "m")),
        )

    def answer(decisions: list[object]) -> list[Lease]:
        leases = [decision for decision in decisions if isinstance(decision, Lease)]
        for lease in leases:
            lease.arrivals.extend([now + lease.predicted_ttft_s] * 3)
            scheduler.first_token(lease, now + lease.predicted_ttft_s)
        return leases

    for _ in range(backend_count * STREAMS_A_BACKEND // 2):
        now += 0.3
        scheduler.submit(queued("interactive"), now)
        answer(list(scheduler.decide(now)))
    while scheduler.queue.count["batch"] < waiting:
        now += 0.3 * (scheduler.queue.count["batch"] == 0)
        scheduler.submit(queued("batch"), now)
        answer(list(scheduler.decide(now)))

    ours, peer = [], []
    for _ in range(DECISIONS):
        now += 0.01
        chat = queued("interactive")
        started_at = time.perf_counter()
        scheduler.submit(chat, now)
        decisions = scheduler.decide(now)
        decided_at = time.perf_counter()
        min(chat.eligible.deployments, key=lambda each: each.backend.endpoints[0].sequences)
        peer.append(time.perf_counter() - decided_at)
        ours.append(decided_at - started_at)
        if not (own := [d for d in decisions if isinstance(d, Lease) and d.queued is chat]):
            raise SystemExit("a chat request was not placed, so this is not the case to measure")
        answer(list(decisions))
        scheduler.release(own[0], AttemptOutcome.FINISHED, now)
        answer(list(scheduler.decide(now := now + 0.5)))
    p50, p99 = (statistics.quantiles(ours, n=100)[n] * 1e6 for n in (49, 98))
    return p50, p99, statistics.median(peer) * 1e6


def measure_turn(session_count: int) -> float:
    """The median in microseconds for a turn of one of these many sessions, on 16 engines."""
    bench = Agents(
        " ".join(f"gpu-{n}" for n in range(16)), kv_tokens=session_count * TURN_TOKENS // 10
    )
    times = []
    for n in range(session_count + DECISIONS):
        turn = bench.next_turn(n % session_count + 1, TURN_TOKENS)
        started_at = time.perf_counter()
        bench.scheduler.submit(turn, bench.now)
        (lease,) = bench.decide()
        times.append(time.perf_counter() - started_at)
        lease.arrivals.append(bench.now)
        bench.scheduler.not_streamed(lease, bench.now)
        bench.finish(lease)
        bench.now += 0.01
        bench.scheduler.sessions.idle_limit_s = math.inf  # None of them is forgotten.
    if (
        sum(len(bench.endpoint(name).working_set) for name in bench.scheduler.backends)
        != session_count
    ):
        raise SystemExit("not every session is in use, so this is not the case to measure")
    return statistics.median(times[session_count:]) * 1e6


if __name__ == "__main__":
    print("| backends | waiting | median | p99 | least-loaded pick | ratio |\n" + "|---" * 6 + "|")
    for count in (16, 256, 1000):
        for waiting in (0, 10_000):
            median_us, p99_us, peer_us = measure(count, waiting)
            print(
                f"| {count} | {waiting:,} | {median_us:.0f} us | {p99_us:.0f} us "
                f"| {peer_us:.1f} us | {median_us / peer_us:.0f}x |"
            )
    few_us, many_us = measure_turn(100), measure_turn(2000)
    print(f"\nA turn among 100 sessions: {few_us:.0f} us. Among 2,000: {many_us:.0f} us.")
