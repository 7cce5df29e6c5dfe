"""The token path: from an adapter's read straight to the caller's write, with no task between."""

from collections.abc import Callable, Sequence
from time import monotonic

from laneway.core.errors import GatewayError, InternalError
from laneway.core.events import Delta, Embeddings, Finish, RateLimit, Route
from laneway.scheduling.ticket import Lease
from laneway.serving.admission import Admission
from laneway.serving.caller import Caller
from laneway.serving.transcript import Transcript


class Relay:
    """The `Receiver` of one attempt. With no transcript, the call is not streamed, and the deltas
    are kept. A crash in here is raised as the gateway's own, or the adapter would be blamed."""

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
        #: What the adapter returned, if the attempt finished.
        self.output: Finish | Embeddings | None = None
        self._caller = caller
        self._transcript = transcript
        self._admission = admission
        self._on_lead = on_lead

    def deltas(self, deltas: Sequence[Delta]) -> None:
        lease, transcript, now = self.lease, self._transcript, monotonic()
        if lease.result:  # Its cancellation is on the way.
            raise GatewayError("the attempt has ended")
        is_first = not lease.arrivals
        for _ in deltas:
            lease.arrivals.append(now)
        try:
            if transcript is None:
                self.kept += deltas
            else:
                if is_first:
                    self._caller.route(self.route)
                if deltas := transcript.pass_on(deltas):
                    self._caller.deltas(deltas)
            if is_first:
                self._admission.scheduler.first_token(lease, now)
                self._on_lead(self)
                self._admission.decide()
        except GatewayError:
            raise
        except Exception as error:
            raise InternalError(self._caller.request_id) from error

    def text(self, text: str, tokens: int, is_reasoning: bool) -> None:
        lease, transcript = self.lease, self._transcript
        arrivals = lease.arrivals
        if transcript and arrivals and not (lease.result or transcript.edits):
            arrivals.append(monotonic())
            try:
                self._caller.text(text, is_reasoning)
            except GatewayError:
                raise
            except Exception as error:
                raise InternalError(self._caller.request_id) from error
            transcript.note_text(text, is_reasoning)
        else:
            self.deltas([Delta("", text) if is_reasoning else Delta(text)])
        if tokens > 1:
            arrivals.extend([arrivals[-1]] * (tokens - 1))

    def not_streamed(self) -> None:
        self._admission.scheduler.not_streamed(self.lease, monotonic())

    def rate_limits(self, limits: Sequence[RateLimit]) -> None:
        self._admission.scheduler.rate_limits(self.lease, limits, monotonic())

    def finished(self, output: Finish | Embeddings) -> None:
        self.output = output
        if not self.lease.arrivals:
            self._on_lead(self)
