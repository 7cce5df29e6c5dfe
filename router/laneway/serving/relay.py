"""The token path: from an adapter's read straight to the caller's write, with no task between."""

from collections.abc import Callable, Sequence
from time import monotonic

import msgspec
from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome
from laneway.core.choices import with_true_reasons
from laneway.core.errors import GatewayError, InternalError
from laneway.core.events import Delta, Finish, Output, RateLimit, Route, Usage
from laneway.core.request import Request
from laneway.scheduling.state.queued import Lease
from laneway.serving.back_pressure import UNCOUNTED_BYTES, BackPressure
from laneway.serving.caller import Caller
from laneway.serving.queueing import Queueing
from laneway.serving.reply_guard import (
    DELTA_BYTES,
    EXTRA_COPIES,
    FIRST_CHECK_BYTES,
    LOGPROB_BYTES,
    audio_usage,
    check_reply,
    usage_to_charge,
)
from laneway.serving.tenant_budgets import AttemptHold
from laneway.serving.transcript import Transcript


class Relay:
    """The `Receiver` of one attempt, which passes the adapter's output on to the caller.

    A request that is not streamed has no transcript, and its deltas are kept until the end. An
    unexpected exception here becomes an `InternalError`, so that the adapter is not blamed.
    """

    #: What the adapter returned, if the attempt finished.
    output: Output | None = None
    # How much more output may arrive before `check_reply` runs, and how much may be unread before
    # back pressure applies.
    _unchecked, _unread_limit = FIRST_CHECK_BYTES, UNCOUNTED_BYTES
    _kept_bytes = 0
    _pause: Callable[[bool], None] | None = None
    _back_pressure: BackPressure | None = None

    def __init__(
        self,
        lease: Lease,
        route: Route,
        caller: Caller,
        transcript: Transcript | None,
        queueing: Queueing,
        hold: AttemptHold | None,
        on_lead: Callable[["Relay"], None],
    ) -> None:
        self.lease, self.route = lease, route
        self.kept: list[Delta] = []
        self._caller, self._transcript = caller, transcript
        self._queueing, self._hold, self._on_lead = queueing, hold, on_lead

    def deltas(self, deltas: Sequence[Delta]) -> None:
        lease, transcript, now = self.lease, self._transcript, monotonic()
        if lease.result:  # Its cancellation is on the way.
            raise GatewayError("the attempt has ended")
        is_first = not lease.arrivals
        for delta in deltas:
            lease.arrivals.append(now)
            self._weigh(delta)
        try:
            if transcript is None:
                self.kept += deltas
            else:
                if is_first:
                    self._caller.route(self.route)
                deltas = transcript.pass_on(deltas)
                if deltas and (unread_bytes := self._caller.deltas(deltas)) > self._unread_limit:
                    self._fell_behind(unread_bytes)
            if is_first:
                self._queueing.scheduler.first_token(lease, now)
                self._on_lead(self)
                self._queueing.decide_soon()
        except GatewayError:
            raise
        except Exception as error:
            raise InternalError(self._caller.request_id) from error
        if self._unchecked <= 0:
            self._check()

    def text(self, text: str, tokens: int, is_reasoning: bool) -> None:
        lease, transcript = self.lease, self._transcript
        arrivals = lease.arrivals
        if transcript and arrivals and not (lease.result or transcript.edits):
            arrivals.append(monotonic())
            try:
                unread_bytes = self._caller.text(text, is_reasoning)
            except GatewayError:
                raise
            except Exception as error:
                raise InternalError(self._caller.request_id) from error
            transcript.note_text(text, is_reasoning)
            lease.reply_bytes += len(text)
            self._unchecked -= len(text) + DELTA_BYTES
            if unread_bytes > self._unread_limit:
                self._fell_behind(unread_bytes)
        else:
            self.deltas([Delta("", text) if is_reasoning else Delta(text)])
        if text.find(" ", 1) > 0:  # An engine may merge tokens, but no token spans words.
            tokens = max(tokens, len(text.split()))
        if tokens > 1:
            arrivals.extend([arrivals[-1]] * (tokens - 1))
            self._unchecked -= DELTA_BYTES * (tokens - 1)
        if self._unchecked <= 0:
            self._check()

    def prompt_counted(self, usage: Usage) -> None:
        self.lease.prompt_usage = usage

    def still_working(self) -> None:
        self.lease.pinged_at = monotonic()

    def can_pause(self, pause: Callable[[bool], None]) -> None:
        self._pause = pause

    def not_streamed(self) -> None:
        self._queueing.scheduler.not_streamed(self.lease, monotonic())

    def rate_limits(self, limits: Sequence[RateLimit]) -> None:
        self._queueing.scheduler.rate_limits(self.lease, limits, monotonic())

    def stop(self) -> None:
        if self._back_pressure:
            self._back_pressure.stop()
        self._pause = self._back_pressure = None

    def finish(self, output: Output, request: Request) -> None:
        """Ends the attempt with the adapter's output, unless a hedge has already won."""
        lease, has_reply = self.lease, False
        if lease.result and not lease.arrivals:
            return
        if not isinstance(output, Finish):
            self.deltas([Delta()])  # To the scheduler, it is a prefill and one token.
        elif request.audio:
            if not lease.arrivals:  # Nothing was said in the recording.
                self.deltas([Delta()])
            output = replace(output, usage=audio_usage(output.usage, lease, request.audio.size))
        else:
            has_reply = request.max_tokens != 0  # With 0, any text is the echo of the prompt.
            if "tool_calls" in output.reasons:
                output = with_true_reasons(output, request.max_tokens, self.route.context_tokens)
            lease.finish_reasons = output.reasons
        if (usage := usage_to_charge(output.usage, lease, has_reply)) is not output.usage:
            output = replace(output, usage=usage)
        self.output = output
        if not lease.arrivals:
            self._on_lead(self)
        self._queueing.scheduler.release(lease, AttemptOutcome.FINISHED, monotonic(), usage)

    def fail(self, error: GatewayError) -> None:
        self._queueing.scheduler.release(
            self.lease, AttemptOutcome.FAILED, monotonic(), error=error
        )

    def _weigh(self, delta: Delta) -> None:
        size = len(delta.text) + len(delta.reasoning)
        for call in delta.tool_calls:
            size += len(call.id) + len(call.name) + len(call.arguments)
        self.lease.reply_bytes += size
        if delta.extras:
            extra_bytes = len(msgspec.json.encode(delta.extras))
            self._unchecked -= extra_bytes
            self._kept_bytes += 0 if self._transcript else EXTRA_COPIES * extra_bytes
        self._unchecked -= size + DELTA_BYTES
        if delta.logprobs and not self._transcript:
            kept_bytes = LOGPROB_BYTES * sum(1 + len(each.top_logprobs) for each in delta.logprobs)
            self._kept_bytes += kept_bytes
            self._unchecked -= kept_bytes

    def _check(self) -> None:
        permit = self._caller.permit
        self._unchecked = check_reply(self.lease, permit, self._hold, self._kept_bytes)

    def _fell_behind(self, unread_bytes: int) -> None:
        if not self._back_pressure:
            self._back_pressure = BackPressure(
                self.lease, self._caller, self._queueing, self._pause
            )
        self._unread_limit = self._back_pressure.fell_behind(unread_bytes)
