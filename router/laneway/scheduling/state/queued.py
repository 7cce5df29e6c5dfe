"""The scheduler's input, `QueuedRequest`, and its decisions: a lease, a refusal or a preemption."""

import itertools
import math
from collections import abc
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field

from laneway.core.attempt import AttemptResult
from laneway.core.audio import AudioSize
from laneway.core.errors import GatewayError
from laneway.core.events import Usage
from laneway.core.latency_class import LatencyClass
from laneway.core.prompt_media import NO_MEDIA, PromptMedia
from laneway.core.request import BYTES_A_TOKEN
from laneway.scheduling import tuning
from laneway.scheduling.state.backend import Deployment, Leg, Role
from laneway.scheduling.state.budget import Reservation
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.endpoint import Endpoint
from laneway.scheduling.state.placement import Candidate
from laneway.scheduling.state.prefixes import Prefixes
from laneway.scheduling.state.sequence import Sequence

# A prefill that is predicted to end within this may have ended already, with its answer on the way.
NEARLY_DONE_S = 0.5


class QueuedRequest(Struct, eq=False, kw_only=True):
    """One attempt's entry in the scheduler. It holds no text.

    Once it is submitted, only the scheduler changes it.
    """

    class_name: str
    latency_class: LatencyClass
    eligible: Eligible
    arrived_at: float
    prompt_bytes: int
    media: PromptMedia = NO_MEDIA
    tenant: str = ""
    #: The name of the budget that it draws on. The scheduler does not read it.
    account: str = ""
    model: str = ""
    max_tokens: int | None = None
    choice_count: int = 1
    streaming: bool = True
    #: As in `Request`. A provider may then charge more for the prompt.
    cache_ttl: str = ""
    prefixes: Prefixes = ()
    #: For a request on audio. Its whole work counts as a prefill, since no steps can be seen.
    audio: AudioSize | None = None
    #: A hash of the caller's name for its conversation, or 0.
    session: int = 0
    #: An RL rollout stays on its session's engine, which has the right version of the weights.
    is_rollout: bool = False
    #: A TTFT that the caller would like, if tighter than its class's.
    wanted_ttft_s: float | None = None
    #: Replaces `eligible` if the request would otherwise be refused.
    fallback: Eligible | None = None
    #: Another model can answer, so it does not wait for backends that are down or over budget.
    has_next_model: bool = False
    #: A hedge starts at once or not at all.
    hedge: bool = False
    #: Whether this attempt follows a failed one. A retry does not wait for KV memory.
    retry: bool = False
    #: When its first token is due. Infinite if its class has no target.
    due_at: float = math.nan
    #: Set once no deployment can keep its target.
    late: bool = False
    #: Set once it has had to wait for KV memory.
    waits_for_memory: bool = False
    #: The endpoint that it is likely to wait for, since that has its session.
    home: Endpoint | None = None
    preemptions: int = 0
    #: The best candidates when it was last judged, and when it last had to wait.
    candidates: abc.Sequence[Candidate] = ()
    awaited: abc.Sequence[Candidate] = ()

    def __post_init__(self) -> None:
        if math.isnan(self.due_at):
            self.due_at = self.arrived_at + self.latency_class.ttft_for(
                self.prompt_bytes / BYTES_A_TOKEN
            )

    @property
    def rough_tokens(self) -> float:
        """The prompt's length, as estimated with no deployment in mind."""
        return self.prompt_bytes / BYTES_A_TOKEN

    @property
    def sure_tokens(self) -> float:
        """The prompt's length on a model that shrinks its media as far as any does."""
        return (self.prompt_bytes - self.media.unsure_bytes) / BYTES_A_TOKEN

    @property
    def has_deadline(self) -> bool:
        """Whether there is still a target to keep."""
        return not self.late and self.due_at < math.inf

    @property
    def longest_wait_s(self) -> float:
        return self.wait_limit_s(self.waits_for_memory)

    def wait_limit_s(self, for_memory: bool) -> float:
        target = self.latency_class
        if for_memory and target.max_wait_s is None:
            return max(target.longest_wait_s, tuning.MAX_MEMORY_WAIT_S)
        return target.longest_wait_s

    @property
    def wanted_at(self) -> float:
        if self.wanted_ttft_s is None:
            return self.due_at
        return min(self.due_at, self.arrived_at + self.wanted_ttft_s)


class SplitTimes(NamedTuple):
    """The decode engine does not say when a transfer ends, so its first step is an estimate."""

    prefill: float
    transfer: float
    first_step: float


class Lease(Sequence, kw_only=True):
    """The grant for one attempt to run on an endpoint, until it is released or preempted."""

    queued: QueuedRequest
    candidate: Candidate
    backend: str
    deployment: Deployment
    endpoint: Endpoint
    reason: str
    predicted_ttft_s: float
    #: What it holds of its deployment's budget.
    reservation: Reservation
    #: The key of the request's session or 0, and whether the session has changed endpoint.
    session: int = 0
    moved: bool = False
    #: The attempt sets this when it sends the request. An unsent request is not billed.
    sent: bool = False
    #: False once the backend is known to send this reply whole.
    streamed: bool = True
    #: The relay adds the length of each delta's text.
    reply_bytes: int = 0
    #: Its prompt's counts, if its backend gave them before the reply.
    prompt_usage: Usage | None = None
    #: When its backend last sent something that was not output.
    pinged_at: float = -math.inf
    #: Set when it ends. From then on none of its tokens may reach the caller.
    result: AttemptResult | None = None
    ended_at: float = math.inf
    #: Its holder sets these, one for each choice, when its reply has finished.
    finish_reasons: abc.Sequence[str] = ()
    #: In a disaggregated request, the decode lease has `prefill`. The prefill lease has `decode`
    #: until it ends.
    prefill: "Lease | None" = None
    decode: "Lease | None" = None
    #: Names it to other replicas.
    number: int = field(default_factory=itertools.count().__next__)

    @property
    def shows_steps(self) -> bool:
        return self.stream_interval == 1 and self.held_back_until < 0 and not self.queued.audio

    @property
    def leg(self) -> Leg:
        return self.candidate.leg

    @property
    def at_fault(self) -> "Lease":
        """Its prefill's lease, if that is what has failed, and otherwise itself."""
        prefill = self.prefill
        return prefill if prefill and prefill.result and prefill.result.error else self

    @property
    def split_times(self) -> "SplitTimes | None":
        """The parts of a split's time to its first token, once that has come."""
        if not (self.prefill and self.arrivals and self.streamed):
            return None
        after_s = max(0.0, self.arrivals[0] - self.prefill.ended_at)
        step_s = min(after_s, self.candidate.prediction.step_s)
        return SplitTimes(self.arrivals[0] - self.started_at - after_s, after_s - step_s, step_s)

    def may_be_prefilled(self, now: float) -> bool:
        """Whether it is the prefill of a split, and too near its end to be stopped safely."""
        is_near = self.started_at + self.predicted_ttft_s - now < NEARLY_DONE_S
        return is_near and self.leg.role is Role.PREFILL

    @property
    def step_s(self) -> float:
        return self.endpoint.step_s(self.speed)

    @property
    def reply_tokens(self) -> int:
        """The reply's tokens so far, estimated by its deltas, or by length if they are merged."""
        tokens = self.deployment.tokens.in_deltas(len(self.arrivals))
        is_merged = self.reply_bytes > 3 * BYTES_A_TOKEN * tokens
        return self.reply_bytes // BYTES_A_TOKEN if is_merged else tokens

    @property
    def heard_at(self) -> float:
        """The time of the last token or the end of a later pause. It needs a first token."""
        return max(self.arrivals[-1], self.held_back_until)


@dataclass(slots=True)
class Refusal:
    queued: QueuedRequest
    error: GatewayError


@dataclass(slots=True)
class Preemption:
    """The lease has ended: stop its work, and submit the request again."""

    lease: Lease


Decision = Lease | Refusal | Preemption
