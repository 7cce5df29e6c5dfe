"""What the scheduler is told about a request, and what it answers."""

from __future__ import annotations

import itertools
import math
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from laneway.core.attempt import AttemptResult
from laneway.core.errors import GatewayError
from laneway.core.request import BYTES_A_TOKEN
from laneway.core.settings import LatencyClass
from laneway.scheduling import tuning
from laneway.scheduling.prefixes import Prefixes

if TYPE_CHECKING:
    from laneway.scheduling.deployment import Deployment
    from laneway.scheduling.lane import Lane
    from laneway.scheduling.placement import Offer


@dataclass(eq=False, slots=True, kw_only=True)
class Ticket:
    """One attempt's entry in the scheduler. It holds no text.

    Once it is submitted, only the scheduler changes it.
    """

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
    #: Its session stays on its engine however short it is, for that engine's weights.
    is_rollout: bool = False
    #: A TTFT that the caller would like, if tighter than its class's.
    wanted_ttft_s: float | None = None
    #: It replaces `lane` if that would refuse the ticket.
    fallback_lane: Lane | None = None
    #: Another model can answer, so it does not wait for backends that are down or over budget.
    has_next_model: bool = False
    #: A hedge starts at once or not at all.
    hedge: bool = False
    #: It follows a failed attempt, so it is never paused.
    retry: bool = False
    #: When its first token is due. Infinite if its class has no target.
    due_at: float = math.nan
    #: Set once no deployment can keep its target.
    late: bool = False
    #: Set while it waits for its session to be admitted, and from then on.
    paused: bool = False
    was_paused: bool = False
    #: The deployment that it is likely to wait for, since that has its session.
    home: Deployment | None = None
    preemptions: int = 0
    #: The best offers when it was last judged, and when it last had to wait.
    offers: Sequence[Offer] = ()
    awaited_offers: Sequence[Offer] = ()

    def __post_init__(self) -> None:
        if math.isnan(self.due_at):
            self.due_at = self.arrived_at + self.latency_class.ttft_for(self.rough_tokens)

    @property
    def rough_tokens(self) -> float:
        """The prompt's length, as estimated with no deployment in mind."""
        return self.prompt_bytes / BYTES_A_TOKEN

    @property
    def has_deadline(self) -> bool:
        """Whether there is still a target to keep."""
        return not self.late and self.due_at < math.inf

    def waits_until(self, ttft_s: float = 0.0) -> float:
        """Returns when it is sent, whatever that delays, if its first token then takes `ttft_s`."""
        wait_s = self.latency_class.longest_wait_s
        if self.was_paused and self.latency_class.max_wait_s is None:
            wait_s = max(wait_s, tuning.MAX_PAUSED_TTFT_S - ttft_s)
        return self.arrived_at + wait_s

    @property
    def wanted_at(self) -> float:
        if self.wanted_ttft_s is None:
            return self.due_at
        return min(self.due_at, self.arrived_at + self.wanted_ttft_s)


@dataclass(eq=False, slots=True)
class Lease:
    """A ticket's place on a deployment, held until it is released or preempted."""

    ticket: Ticket
    deployment: Deployment
    reason: str
    started_at: float
    prompt_tokens: int
    #: Those that the backend has probably not cached.
    new_tokens: int
    predicted_ttft_s: float
    #: When each delta came. Its holder appends to this, which is all that a token costs here.
    arrivals: MutableSequence[float]
    #: It was overdue, so it is not preempted.
    protected: bool = False
    #: It is on a deployment that its class only spills to.
    spilled: bool = False
    #: The key of its session, or 0, and whether it takes a long one from its last backend.
    session: int = 0
    moved: bool = False
    #: Its holder sets this as the request leaves. Until then it costs nothing.
    sent: bool = False
    #: False once the backend is known to send this reply whole.
    streamed: bool = True
    #: Its holder adds the length of each delta's text.
    reply_bytes: int = 0
    #: Until when it was last held back for a slow caller, or its engine paused. Infinite meanwhile.
    held_back_until: float = -math.inf
    #: When its backend last sent something that was not output.
    pinged_at: float = -math.inf
    #: Set when it ends. From then on none of its tokens may reach the caller.
    result: AttemptResult | None = None
    ended_at: float = math.inf
    #: Names it to other replicas.
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def backend(self) -> str:
        return self.deployment.backend.name

    @property
    def reply_tokens(self) -> int:
        """Estimates what has come: by its deltas, or by its length if they were plainly merged."""
        tokens = self.deployment.tokens.in_deltas(len(self.arrivals))
        is_merged = self.reply_bytes > tuning.MERGED_BYTES_A_TOKEN * tokens
        return self.reply_bytes // BYTES_A_TOKEN if is_merged else tokens

    @property
    def heard_at(self) -> float:
        """When its backend was last heard, or could last not have been. It needs a first token."""
        return max(self.arrivals[-1], self.held_back_until)


@dataclass(eq=False, slots=True)
class PeerPrompt:
    """Stands for another replica's lease, while that has had no first token."""

    deployment: Deployment
    started_at: float
    prompt_tokens: int
    new_tokens: int


Prompt = Lease | PeerPrompt


@dataclass(slots=True)
class Refusal:
    ticket: Ticket
    error: GatewayError


@dataclass(slots=True)
class Preemption:
    """The lease has ended: stop its work, and submit the request again."""

    lease: Lease


Decision = Lease | Refusal | Preemption
