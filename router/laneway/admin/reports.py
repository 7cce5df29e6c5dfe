"""What became of one request, in words and figures. It holds none of its caller's text."""

import math
import re
import socket
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from laneway.core.errors import GatewayError, InvalidRequest
from laneway.core.parameters import KNOWN_PARAMETERS
from laneway.core.request import SHAPE_FEATURES
from laneway.core.text import short_duration
from laneway.fleet.registry import Fleet
from laneway.policy.classify import Verdict
from laneway.scheduling.policy.words import NOT_PREFERRED, ONLY_PREFILLS, why_lost, why_waiting
from laneway.scheduling.state.eligible import Eligible
from laneway.scheduling.state.placement import Candidate
from laneway.scheduling.state.queued import Lease, QueuedRequest
from laneway.telemetry.record import RequestRecord

MAX_ATTEMPTS, MAX_BACKENDS, MAX_AWAITED = 16, 64, 3
# A wait shorter than this needs no explaining.
NOTABLE_WAIT_S = 0.02

# Any other is a caller's word.
_KNOWN_FEATURES = KNOWN_PARAMETERS | SHAPE_FEATURES
_KNOWN_FIELDS = KNOWN_PARAMETERS | {
    *("model", "messages", "prompt", "input", "instructions", "system", "stream", "stream_options"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "previous_response_id"),
    *("latency_class", "service_tier", "session_id", "user", "query", "documents", "file", "voice"),
}
_HEDGE = "the first attempt was slow, so a second one (a hedge) was sent beside it"
_HOST = socket.gethostname()


class AttemptReport(Struct, gc=False):
    backend: str
    reason: str
    outcome: str
    start_s: float
    predicted_ttft_s: float
    ttft_s: float | None
    total_s: float
    prompt_tokens: int
    expected_cached_tokens: int
    cached_tokens: int
    completion_tokens: int
    dollars: float
    prefill_backend: str = ""
    prefill_s: float | None = None
    transfer_s: float | None = None
    first_step_s: float | None = None


class BackendVerdict(Struct, gc=False):
    backend: str
    reason: str
    predicted_ttft_s: float | None = None


class RequestReport(Struct, gc=False):
    """admin.proto describes the fields. Replicas exchange these, so a new one needs a default."""

    request_id: str
    arrived_at: float
    replica: str
    tenant: str
    key_id: str
    requested_model: str
    model: str
    latency_class: str
    class_reason: str
    outcome: str
    summary: str
    target_ttft_s: float | None
    ttft_s: float | None
    total_s: float
    queue_s: float
    queue_reason: str
    fallbacks: Sequence[str]
    attempts: Sequence[AttemptReport]
    other_backends: Sequence[BackendVerdict]


class KeptReport(Struct, gc=False):
    """A report less what is only worked out if it is read: its summary, and the backends that were
    never asked. It holds no list, so that thousands cost the garbage collector nothing."""

    report: RequestReport
    verdict: Verdict | None
    features: frozenset[str]
    eligible: Eligible | None
    miss: str
    #: Which of the report's attempts led at the end, if any.
    leader: AttemptReport | None

    def complete(self, fleet: Fleet) -> RequestReport:
        others = [*self.report.other_backends, *self._unasked(fleet)]
        summary = self.report.summary or _summary(self.report, self.miss, self.leader)
        return replace(self.report, summary=summary, other_backends=others[:MAX_BACKENDS])

    def _unasked(self, fleet: Fleet) -> Iterator[BackendVerdict]:
        report = self.report
        known = {each.backend for each in report.other_backends}
        known.update(name for e in report.attempts for name in (e.backend, e.prefill_backend))
        spill = self.eligible.spill if self.eligible and report.attempts else ()
        needed_no_spill = known.isdisjoint(each.backend.name for each in spill)
        for deployment in fleet.deployments(report.model):
            if not self.verdict or (name := deployment.backend.name) in known:
                continue
            if needed_no_spill and deployment in spill:
                reason = NOT_PREFERRED
            elif self.eligible and deployment in self.eligible and deployment.role == "prefill":
                reason = ONLY_PREFILLS
            elif self.eligible and deployment in self.eligible:
                reason = "was not among the best few candidates"
            elif not (reason := fleet.why_closed(deployment, self.features, self.verdict)):
                if not self.eligible:
                    continue
                reason = "was ruled out by a parameter, its context length, its price or a failure"
            yield BackendVerdict(name, f"It {reason}.")


def keep(record: RequestRecord, now: float, is_open: bool = False) -> KeptReport:
    """`now` is on the monotonic clock."""
    first, lease, began_at = record.queued, record.lease, record.arrived_at
    queued = lease.queued if lease else record.latest_queued
    queue_s = record.queue_s + (record.queued_for_s(now) if is_open else 0)
    attempts = {each: _attempt(each, began_at, now) for each in record.leases[-MAX_ATTEMPTS:]}
    report = RequestReport(
        record.request_id,
        time.time() - (time.monotonic() - began_at),
        _HOST,
        record.tenant,
        record.key_id,
        record.requested_model,
        record.model,
        record.route.latency_class,
        record.class_reason,
        "open" if is_open else record.outcome,
        _cause(record.error) if record.error else _pace(record) if record.miss == "pace" else "",
        first.due_at - began_at if first and first.due_at < math.inf else None,
        record.ttft_s,
        now - began_at,
        queue_s,
        _why_queued(queued) if queued and queue_s > NOTABLE_WAIT_S else "",
        tuple(f"{model}: {error.safe_cause}" for model, error in record.fallbacks),
        tuple(attempts.values()),
        tuple(_passed_over(queued.candidates, lease)) if queued else (),
    )
    return KeptReport(
        report,
        record.verdict,
        record.features and record.features & _KNOWN_FEATURES,
        queued.eligible if queued else None,
        record.miss,
        attempts.get(lease) if lease else None,
    )


def _cause(error: GatewayError) -> str:
    """Names the field at fault too, unless its name may be the caller's own word."""
    field = re.split(r"\W", error.field, maxsplit=1)[0]
    if not (isinstance(error, InvalidRequest) and field in _KNOWN_FIELDS):
        return error.safe_cause
    return f"{error.safe_cause}; the field at fault is `{field}`"


def _pace(record: RequestRecord) -> str:
    """Gives a late reply's pace up to where it was furthest behind, since it may have caught up."""
    arrivals, queued = record.arrivals or [record.ended_at], record.queued
    target_s = (queued and queued.latency_class.tpot_s) or 0
    per_delta = record.reply_tokens / len(arrivals)
    worst = max(range(len(arrivals)), key=lambda n: arrivals[n] - n * per_delta * target_s)
    tokens = max(1, round(worst * per_delta))
    pace = short_duration((arrivals[worst] - arrivals[0]) / tokens)
    return (
        f"the first token was on time, but {record.route.backend} then took {pace} per token "
        f"for the next {tokens:,}, against a target of {short_duration(target_s)}"
    )


def _attempt(lease: Lease, began_at: float, now: float) -> AttemptReport:
    result, started_at = lease.result, lease.started_at
    outcome = result.outcome.name.lower().replace("_", " ") if result else "open"
    if result and result.error:
        outcome += ": " + result.error.safe_cause.removeprefix(f"backend {lease.backend} failed: ")
    return AttemptReport(
        lease.backend,
        _HEDGE if lease.queued.hedge else lease.reason,
        outcome,
        started_at - began_at,
        lease.predicted_ttft_s,
        lease.arrivals[0] - started_at if lease.arrivals else None,
        (lease.ended_at if result else now) - started_at,
        result.usage.prompt_tokens if result else lease.prompt_tokens,
        (lease.prefill or lease).cached_tokens,
        result.usage.cached_tokens if result else 0,
        result.usage.completion_tokens if result else len(lease.arrivals),
        result.dollars if result else 0.0,
        lease.prefill.backend if lease.prefill else "",
        *((lease.prefill and lease.split_times) or ()),
    )


def _passed_over(candidates: Sequence[Candidate], lease: Lease | None) -> list[BackendVerdict]:
    chosen = lease.candidate if lease else None
    return [
        BackendVerdict(
            each.deployment.backend.name, f"It {why_lost(each, chosen)}.", each.prediction.ttft_s
        )
        for each in candidates
        if each is not chosen
    ]


def _why_queued(queued: QueuedRequest) -> str:
    causes = [
        f"backend {each.deployment.backend.name} {why_waiting(each)}"
        for each in islice(queued.awaited, MAX_AWAITED)
    ]
    if queued.waits_for_memory:
        causes.insert(0, "its session waited for room in the KV cache")
    return "; ".join(causes) or "other requests were ahead of it"


def _summary(report: RequestReport, miss: str, leader: AttemptReport | None) -> str:
    target_s, ttft_s = report.target_ttft_s, report.ttft_s or report.total_s
    if report.outcome == "on_target":
        return "the request met its latency target" if target_s else "the request finished"
    if report.outcome != "late":
        where = f"on {leader.backend}" if leader else "in the queue"
        what = "the request is still" if report.outcome == "open" else "the caller left it"
        tokens = "" if report.ttft_s else ", with no token yet"
        return f"{what} {where} after {short_duration(report.total_s)}{tokens}"
    assert leader
    if miss == "failover":
        failed = (e.backend for e in report.attempts if e.outcome.startswith(("failed", "timed")))
        where = " and ".join(dict.fromkeys(failed)) or "another backend"
        return f"the request failed on {where}, and {leader.backend} finished it late"
    late = f"the first token took {short_duration(ttft_s)}"
    late += f", against a target of {short_duration(target_s or 0)}"
    if miss == "queue":
        return f"{late}; the request waited {short_duration(report.queue_s)} in the gateway's queue"
    taken_s = ttft_s - leader.start_s
    predicted = short_duration(leader.predicted_ttft_s)
    engines = " and ".join(filter(None, (leader.prefill_backend, leader.backend)))
    return f"{late}; {engines} took {short_duration(taken_s)}, where {predicted} was predicted"
