"""The result of one attempt on one deployment. Bills, caps and metrics are sums of these."""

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
    #: The caller left, or a hedged attempt produced the first token sooner.
    CANCELLED = auto()


class AttemptResult(Struct, frozen=True):
    outcome: AttemptOutcome
    #: The backend's counts, or else an estimate. A rejected request used no tokens.
    usage: Usage
    dollars: float
    #: Set if the attempt failed or timed out.
    error: GatewayError | None = None
