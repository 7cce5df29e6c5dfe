"""A place where a request could run, what would happen there, and what that would cost."""

from collections.abc import Iterator
from enum import Enum
from operator import add

from msgspec import Struct
from msgspec.structs import asdict, astuple

from laneway.scheduling.state.backend import Deployment, Leg
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.sequence import Sequence
from laneway.scheduling.state.speed import Speed


class Prediction(Struct, gc=False):
    """What would happen if a prompt were sent now."""

    prompt_tokens: int
    cached_tokens: int
    ttft_s: float
    #: By how much the first token may well be later than that.
    margin_s: float
    #: The time per token once it is running.
    step_s: float
    #: The device time of the prompts ahead and of this prompt, and this prompt's steps.
    backlog_s: float
    prefill_s: float
    steps: int
    #: What `Speed` needs in order to learn from the first token.
    terms: tuple[float, ...]
    known_s: float
    #: Those of the cached tokens that would come from host memory.
    reloaded_tokens: int


class Cost(Struct, gc=False):
    """The terms of a candidate's cost, which docs/scheduling.md explains.

    The unit is one missed target in the request's own class.
    """

    miss: float = 0.0
    harm: float = 0.0
    headroom: float = 0.0
    eviction: float = 0.0
    move: float = 0.0
    memory: float = 0.0
    heat: float = 0.0
    rate_limit: float = 0.0
    transfer: float = 0.0
    spill: float = 0.0
    dollars: float = 0.0
    preemption: float = 0.0
    congestion: float = 0.0
    time: float = 0.0
    wait: float = 0.0

    def total(self) -> float:
        total: float = sum(astuple(self))
        return total

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(add, astuple(self), astuple(other)))

    def terms(self) -> Iterator[tuple[str, float]]:
        """Yields those that are not zero, from the largest."""
        ordered = sorted(asdict(self).items(), key=lambda term: -term[1])
        return ((name.replace("_", " "), value) for name, value in ordered if value)


class Rejection(Enum):
    """Why an endpoint cannot take a request now, at any cost."""

    DOWN = "is down"
    BUDGET = "has reached a rate limit or a spending cap"
    FULL = "is running as many requests as it can"
    MEMORY = "has too little free KV cache"
    PINNED = "does not have the rollout's session"


#: The rejections that do not clear when a running request ends.
CLOSED = Rejection.DOWN, Rejection.BUDGET, Rejection.PINNED


class Candidate(Struct, eq=False):
    """One way to run a request, with its prediction and its cost."""

    leg: Leg
    #: Those of its leg.
    deployment: Deployment
    endpoint: Endpoint
    speed: Speed
    spill: bool
    prediction: Prediction
    cost: Cost
    dollars: float = 0.0
    rejection: Rejection | None = None
    #: How soon what stands in its way should have passed.
    clears_in_s: float = 0.0
    #: What would be preempted to make room.
    victims: tuple[Sequence, ...] = ()
    total: float = 0.0
    #: In a disaggregated request, the prefill's candidate. The times, cost and rejection above then
    #: cover both engines.
    prefill: "Candidate | None" = None

    @property
    def rejecting(self) -> "Candidate":
        """The prefill's candidate if that caused the rejection, and otherwise this one."""
        prefill = self.prefill
        return (
            prefill
            if prefill and prefill.rejection and prefill.rejection is self.rejection
            else self
        )
