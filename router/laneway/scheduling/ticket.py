"""What the scheduler is told about a request, and what it answers."""

import itertools
import math
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field

from laneway.core.errors import GatewayError
from laneway.core.events import Usage
from laneway.core.lane import Lane
from laneway.core.settings import LatencyClass

#: Growing prefixes of a prompt: the length of each in bytes, and a hash of it.
Prefixes = Sequence[tuple[int, int]]


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket:
    """One request's claim to a backend, kept through all of its attempts. It holds no text."""

    class_name: str
    latency_class: LatencyClass
    lane: Lane
    arrived_at: float
    prompt_bytes: int
    tenant: str = ""
    model: str = ""
    max_tokens: int | None = None
    choice_count: int = 1
    streaming: bool = True
    prefixes: Prefixes = ()
    #: A hash of the caller's name for its conversation, or 0.
    session: int = 0
    #: A TTFT that the caller would like, if tighter than its class's.
    wanted_ttft_s: float | None = None
    preemptions: int = 0
    #: Its lane leaves out backends that have failed it, but that it could go back to.
    narrowed: bool = False
    #: When its first token is due. Infinite if its class has no target.
    due_at: float = field(init=False)
    #: Set once no backend can keep its target.
    late: bool = False

    def __post_init__(self) -> None:
        self.due_at = self.arrived_at + self.latency_class.ttft_for(self.prompt_bytes / 4)

    @property
    def has_deadline(self) -> bool:
        """Whether there is still a target to keep."""
        return not self.late and self.due_at < math.inf

    @property
    def wanted_at(self) -> float:
        if self.wanted_ttft_s is None:
            return self.due_at
        return min(self.due_at, self.arrived_at + self.wanted_ttft_s)


@dataclass(eq=False, slots=True)
class Lease:
    """A ticket's place on a backend, held until the ticket is retired or preempted."""

    ticket: Ticket
    backend: str
    reason: str
    started_at: float
    prompt_tokens: float
    #: The prompt, less what the backend has probably cached, in tokens.
    work_tokens: float
    predicted_ttft_s: float
    #: When each delta came. Its holder appends to this, which is all that a token costs here.
    arrivals: MutableSequence[float]
    #: It was overdue, so it is not preempted.
    protected: bool = False
    #: Its holder sets these before retiring it. A request that was turned away is not charged.
    usage: Usage | None = None
    charged: bool = True
    #: Its prompt and completion tokens, told or estimated. Set when it is closed.
    used_tokens: tuple[float, float] = (0.0, 0.0)
    #: It is on a backend that its class only spills to.
    spilled: bool = False
    preempted: bool = False
    #: Set when it is preempted or given up.
    void: bool = False
    #: Names it to other replicas.
    number: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False, slots=True)
class PeerPrompt:
    """Stands for another replica's lease, while that has had no first token."""

    started_at: float
    prompt_tokens: float
    work_tokens: float


Prompt = Lease | PeerPrompt


class Sidelined(GatewayError):
    """Nothing in a narrowed lane can take the ticket. Submit it again with its whole lane."""


@dataclass(slots=True)
class Refusal:
    ticket: Ticket
    error: GatewayError


@dataclass(slots=True)
class Preemption:
    """The lease is void: stop its work, and submit its ticket again."""

    lease: Lease


Decision = Lease | Refusal | Preemption
