"""A request as an endpoint knows it, whether this replica sent it or another did."""

import math
from array import array
from collections.abc import MutableSequence

from msgspec import Struct, field

from laneway.scheduling.state.speed import Speed


class Sequence(Struct, eq=False, kw_only=True):
    speed: Speed
    started_at: float
    prompt_tokens: int
    #: Those that the endpoint has probably not cached.
    new_tokens: int
    #: Those of the cached that it has only in host memory.
    reloaded_tokens: int = 0
    #: Whether those that are not cached come from another engine, and so need no prefill here.
    is_transferred: bool = False
    choice_count: int = 1
    #: The tenant whose share of the slots this counts against. Empty for preemptible work.
    tenant: str = ""
    tokens_per_delta: float = 1.0
    #: How many tokens its backend was asked to send together.
    stream_interval: int = 1
    #: The arrival time of each delta. Appending to this is the scheduler's only cost per token.
    arrivals: MutableSequence[float] = field(default_factory=lambda: array("d"))
    #: Until when it was last held back for a slow caller, or its engine paused. Infinite meanwhile.
    held_back_until: float = -math.inf

    @property
    def cached_tokens(self) -> int:
        return self.prompt_tokens - self.new_tokens

    @property
    def shows_steps(self) -> bool:
        """Whether its tokens come as the device makes them."""
        return self.stream_interval == 1 and self.held_back_until < 0

    @property
    def steps(self) -> float:
        """Estimates how many steps have given it a token."""
        return len(self.arrivals) * self.tokens_per_delta / self.choice_count
