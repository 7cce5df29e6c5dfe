"""The token path: from an adapter's read straight to the caller's write, with no task between."""

from collections.abc import Callable, Sequence
from time import monotonic

from laneway.core.events import Delta, RateLimit, Route
from laneway.scheduling.ticket import Lease
from laneway.serving.admission import Admission, Interrupted
from laneway.serving.caller import Caller
from laneway.serving.transcript import Transcript


class Relay:
    """The `Receiver` of one attempt. With no transcript, the call is not streamed, and the deltas
    are kept."""

    __slots__ = ("_admission", "_caller", "_on_lead", "_transcript", "kept", "lease", "route")

    def __init__(
        self,
        lease: Lease,
        route: Route,
        caller: Caller,
        transcript: Transcript | None,
        admission: Admission,
        on_lead: Callable[["Relay"], None],
    ) -> None:
        self.lease = lease
        self.route = route
        self.kept: list[Delta] = []
        self._caller = caller
        self._transcript = transcript
        self._admission = admission
        self._on_lead = on_lead

    def deltas(self, deltas: Sequence[Delta]) -> None:
        lease, transcript, now = self.lease, self._transcript, monotonic()
        if lease.void:  # Its cancellation is on the way.
            raise Interrupted("interrupted")
        arrivals = lease.arrivals
        first = not arrivals
        for _ in deltas:
            arrivals.append(now)
        if transcript is None:
            self.kept += deltas
        else:
            if first:
                self._caller.route(self.route)
            if not transcript.owed_space or (deltas := transcript.without_owed_space(deltas)):
                self._caller.deltas(deltas)
                transcript.note(deltas)
        if first:
            self._on_lead(self)
            self._admission.scheduler.first_token(lease, now)
            self._admission.decide()

    def text(self, text: str, tokens: int, is_reasoning: bool) -> None:
        lease, transcript = self.lease, self._transcript
        arrivals = lease.arrivals
        if transcript and arrivals and not (lease.void or transcript.owed_space):
            arrivals.append(monotonic())
            self._caller.text(text, is_reasoning)
            if is_reasoning:
                transcript.has_reasoning = True
            else:
                transcript.text += text.encode()
        else:
            self.deltas([Delta("", text) if is_reasoning else Delta(text)])
        if tokens > 1:
            arrivals.extend([arrivals[-1]] * (tokens - 1))

    def rate_limits(self, limits: Sequence[RateLimit]) -> None:
        self._admission.scheduler.rate_limits(self.lease, limits, monotonic())
