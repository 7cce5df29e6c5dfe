"""What one attempt on one deployment came to. Every bill, cap and metric is a sum of these."""

from enum import Enum, auto

from msgspec import Struct

from laneway.core.errors import GatewayError
from laneway.core.events import Usage


class AttemptOutcome(Enum):
    FINISHED = auto()
    #: The adapter raised an error.
    FAILED = auto()
    #: The gateway gave up on a backend that was silent or too slow.
    TIMED_OUT = auto()
    PREEMPTED = auto()
    #: Its caller left, or the attempt beside it had the first token.
    CANCELLED = auto()


class AttemptResult(Struct, frozen=True):
    outcome: AttemptOutcome
    #: As the backend reported it, or else estimated. A request that it turned away used nothing.
    usage: Usage
    dollars: float
    #: Set if it failed or timed out.
    error: GatewayError | None = None
