"""Runs a disaggregated attempt, or split: the prefill on one engine and the decoding on another."""

import asyncio
from collections.abc import Mapping
from time import monotonic
from typing import Any

from msgspec.structs import replace

from laneway.core.attempt import AttemptOutcome
from laneway.core.errors import BackendError, GatewayError
from laneway.core.events import Output
from laneway.core.request import Request
from laneway.fleet.registry import Fleet
from laneway.scheduling.state.queued import NEARLY_DONE_S
from laneway.serving.queueing import Queueing
from laneway.serving.relay import Relay

# How long an abandoned split may keep running, and how many may do so at once.
MAX_WINDING_DOWN_S, MAX_WINDING_DOWN = 10.0, 256


class Splits:
    """Runs each split in its own task, which can outlive its attempt.

    A prefill engine holds a prompt's KV cache until a decode engine fetches it, and has no API to
    free it. So a split that is abandoned after its prefill keeps running until its first token,
    which the relay then discards.
    """

    def __init__(self) -> None:
        self._winding_down: dict[asyncio.Task[Output], asyncio.TimerHandle] = {}

    async def answer(
        self, fleet: Fleet, queueing: Queueing, request: Request, relay: Relay
    ) -> Output:
        split = _Split(fleet, queueing, request, relay)
        try:
            return await asyncio.shield(split.task)
        except asyncio.CancelledError:
            has_room = len(self._winding_down) < MAX_WINDING_DOWN
            delay_s = split.time_to_wind_down_s() if has_room else 0.0
            timer = asyncio.get_running_loop().call_later(delay_s, split.task.cancel)
            self._winding_down[split.task] = timer
            split.task.add_done_callback(self._wound_down)
            raise

    def _wound_down(self, task: asyncio.Task[Output]) -> None:
        self._winding_down.pop(task).cancel()
        if not task.cancelled():
            task.exception()  # Nobody is left to be told of it.


class _Split:
    def __init__(self, fleet: Fleet, queueing: Queueing, request: Request, relay: Relay) -> None:
        assert relay.lease.prefill
        self._lease, self._prefill_lease = relay.lease, relay.lease.prefill
        self._decoder = fleet.backends[self._lease.backend]
        self._prefiller = fleet.backends[self._prefill_lease.backend]
        self._queueing, self._request, self._relay = queueing, request, relay
        self._transfer: asyncio.Future[Mapping[str, Any]] = asyncio.Future()
        self._prefill_has_failed = False
        self.task = asyncio.create_task(self._run())

    def time_to_wind_down_s(self) -> float:
        """Returns how long the split should keep running, now that its attempt was abandoned."""
        prefill = self._prefill_lease
        if self._lease.arrivals or self._prefill_has_failed:
            return 0.0
        if prefill.arrivals or prefill.may_be_prefilled(monotonic()):
            return MAX_WINDING_DOWN_S
        # If both engines were called at once, each must hear from the other before it can let go.
        return NEARLY_DONE_S if self._transfer.done() else 0.0

    async def _run(self) -> Output:
        protocol = self._prefiller.settings.transfer_protocol
        prefilling, expiry = asyncio.create_task(self._prefill()), None
        release = self._decoder.hold_adapter()
        try:
            request = replace(self._request, transfer=await self._transfer)
            self._lease.sent = True
            if self._lease.result:
                request = replace(request, max_tokens=1)
            elif protocol and (delay_s := protocol.expires_in_s):
                expiry = asyncio.get_running_loop().call_later(delay_s, self._expire)
            return await self._decoder.answer(request, self._relay)
        finally:
            release()
            prefilling.cancel()
            if expiry:
                expiry.cancel()

    def _expire(self) -> None:
        if self._lease.streamed and not self._lease.arrivals:
            error = BackendError("it did not fetch the prefill's KV cache before the cache expired")
            self._queueing.interrupt(self._lease, AttemptOutcome.FAILED, error)

    async def _prefill(self) -> None:
        lease, queueing = self._prefill_lease, self._queueing
        try:
            request = replace(self._request, rank=lease.endpoint.rank, stream_interval=1)
            await self._prefiller.prefill(request, self._hand_over)
            if not self._transfer.done():
                raise BackendError("its adapter handed nothing over to the decode engine")
        except GatewayError as error:
            self._prefill_has_failed = True
            if not lease.result:
                queueing.interrupt(lease, AttemptOutcome.FAILED, error)
            elif not lease.arrivals:  # It is only winding down.
                self.task.cancel()
        else:
            queueing.scheduler.prefilled(lease, monotonic())
            queueing.decide_soon()

    def _hand_over(self, transfer: Mapping[str, Any]) -> None:
        if not self._transfer.done():
            self._transfer.set_result(transfer)
