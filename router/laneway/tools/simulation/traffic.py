"""A request as the simulator knows it, and the built-in generators of traffic."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling.state.prefixes import Prefixes, block_end

MAX_REQUESTS = 1_000_000
AGENTS_A_CHAT_PER_S = 4
# A coding agent's instructions and tools, and the context at which it sums up and starts again.
SYSTEM_TOKENS, COMPACTED_AT_TOKENS = 12_000, 100_000


@dataclass(frozen=True, slots=True)
class Arrival:
    at: float
    prompt_tokens: int
    reply_tokens: int
    #: The class that its caller declares, if any.
    latency_class: str = ""
    streaming: bool = True
    model: str = ""
    tenant: str = ""
    user: str = ""
    max_tokens: int | None = None
    #: In bytes, at `BYTES_A_TOKEN`.
    prefixes: Prefixes = ()
    #: The id of its conversation, or 0, and whether the caller sends that id.
    session: int = 0
    named: bool = False
    #: If set, it is sent this long after its session's last turn ends, and `at` is only a guess.
    pause_s: float | None = None


def _tokens(dice: random.Random, median: float, spread: float, most: int) -> int:
    return min(most, math.ceil(dice.lognormvariate(math.log(median), spread)))


def steady_chat(per_s: float, seconds: float, seed: int) -> list[Arrival]:
    """Poisson arrivals, with sizes like those of public chat traces."""
    dice = random.Random(seed)
    moments = itertools.accumulate(iter(lambda: dice.expovariate(per_s), None))
    return [
        Arrival(at, _tokens(dice, 800, 0.8, 4000), _tokens(dice, 180, 0.7, 1000))
        for at in itertools.takewhile(lambda at: at < seconds, moments)
    ]


def bursty_chat(per_s: float, seconds: float, seed: int) -> list[Arrival]:
    """Steady chat, and about twice a minute a burst of code completions: long prompts, short
    replies, at twice the steady rate for five to fifteen seconds."""
    dice, arrivals = random.Random(seed + 1), steady_chat(per_s, seconds, seed)
    at = dice.uniform(10, 30)
    while at < seconds:
        ends_at = min(seconds, at + dice.uniform(5, 15))
        while (at := at + dice.expovariate(2 * per_s)) < ends_at:
            arrivals.append(
                Arrival(at, _tokens(dice, 1600, 0.8, 7500), _tokens(dice, 20, 0.8, 200))
            )
        at += dice.uniform(10, 30)
    return sorted(arrivals, key=lambda arrival: arrival.at)


def agent_sessions(per_s: float, seconds: float, seed: int) -> list[Arrival]:
    """Conversations of eight turns, each of which repeats all that came before."""
    dice, arrivals = random.Random(seed), []
    for number, first in enumerate(steady_chat(per_s / 8, seconds, seed)):
        at, tokens = first.at, 1000 + first.prompt_tokens
        for _ in range(8):
            ends = range(1024, tokens * BYTES_A_TOKEN + 1, 1024)
            prefixes = [(end, hash((number, end))) for end in ends]
            reply_tokens = _tokens(dice, 80, 0.6, 400)
            if at < seconds:
                arrivals.append(Arrival(at, tokens, reply_tokens, prefixes=prefixes))
            at += reply_tokens * 0.04 + dice.uniform(0.5, 3)
            tokens += reply_tokens + _tokens(dice, 400, 0.7, 3000)
    return sorted(arrivals, key=lambda arrival: arrival.at)


def coding_agents(per_s: float, seconds: float, seed: int) -> list[Arrival]:
    """Agents that share a system prompt, and each send a turn, run a tool, and send the next."""
    dice, arrivals = random.Random(seed), []
    for number in range(math.ceil(per_s * AGENTS_A_CHAT_PER_S)):
        at, pause_s, session = dice.uniform(0, min(20, seconds / 5)), None, hash((seed, number))
        tokens, context = SYSTEM_TOKENS + _tokens(dice, 20_000, 0.7, 70_000), session
        while at < seconds:
            reply_tokens, prefixes = _tokens(dice, 200, 0.9, 2000), _agent_prefixes(context, tokens)
            turn = Arrival(at, tokens, reply_tokens, prefixes=prefixes, session=session, named=True)
            arrivals.append(replace(turn, pause_s=pause_s))
            pause_s = min(30.0, dice.lognormvariate(0.5, 1.1))
            at += reply_tokens * 0.005 + pause_s  # As on a very fast fleet, so that none runs out.
            tokens += reply_tokens + _tokens(dice, 600, 1.1, 20_000)
            if tokens > COMPACTED_AT_TOKENS:
                tokens, context = SYSTEM_TOKENS + _tokens(dice, 4000, 0.4, 10_000), context + 1
    return sorted(arrivals, key=lambda arrival: arrival.at)


def _agent_prefixes(context: int, tokens: int) -> Prefixes:
    prefixes, end = [], 0
    while (end := block_end(end)) <= tokens * BYTES_A_TOKEN:
        prefixes.append(
            (end, end if end <= SYSTEM_TOKENS * BYTES_A_TOKEN else hash((context, end)))
        )
    return prefixes


def bulk_work(seed: int) -> Iterator[Arrival]:
    """An evaluation script's calls, without end."""
    dice = random.Random(seed + 2)
    while True:
        prompt_tokens, reply_tokens = _tokens(dice, 700, 0.9, 8000), _tokens(dice, 160, 0.7, 1000)
        yield Arrival(0, prompt_tokens, reply_tokens, "batch", streaming=False, user="script")


GENERATORS = {
    "steady": steady_chat,
    "bursty": bursty_chat,
    "agents": agent_sessions,
    "coding-agents": coding_agents,
}
