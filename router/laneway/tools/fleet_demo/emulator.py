"""An adapter that runs the simulator's device model in real time."""

import asyncio
import random
import time
from dataclasses import dataclass

from laneway.adapter import (
    Adapter,
    BackendError,
    Finish,
    Overloaded,
    Receiver,
    Request,
    Status,
    Usage,
)
from laneway.tools.fleet_demo.prompts import TOKEN, read_prompt
from laneway.tools.simulation.clock import Clock
from laneway.tools.simulation.device import Device
from laneway.tools.simulation.device_model import DeviceModel
from laneway.tools.simulation.rank import Sequence

TICK_S = 0.01
# Tokens between the first and the last go out in bunches, which saves most of the demo's CPU.
BUNCH_S = 0.04


@dataclass(eq=False, slots=True)
class _Stream:
    """The device's listener for one reply."""

    receiver: Receiver
    ended: asyncio.Future[None]
    sent_tokens: int = 0
    due_at: float = 0.0
    is_whole: bool = False

    def first_token(self) -> None:
        self.due_at = 0.0

    def finished(self) -> None:
        self.due_at, self.is_whole = 0.0, True

    def failed(self) -> None:
        self.ended.set_exception(BackendError("it crashed"))

    def deliver(self, made_tokens: int, now: float) -> None:
        if now < self.due_at or made_tokens == self.sent_tokens or self.ended.done():
            return
        tokens, self.sent_tokens = made_tokens - self.sent_tokens, made_tokens
        self.due_at = now + BUNCH_S
        try:
            self.receiver.text(TOKEN * tokens, tokens, False)
        except Exception as error:  # It belongs to this request, not to the device's task.
            self.ended.set_exception(error)
        else:
            if self.is_whole:
                self.ended.set_result(None)


class EmulatedAdapter(Adapter):
    def __init__(self, model: DeviceModel, hosted: bool) -> None:
        self._clock = Clock()
        self._device = Device(model, self._clock, random.Random())
        self._hosted = hosted
        self._streams: dict[_Stream, Sequence] = {}
        self._ticking: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._ticking = asyncio.create_task(self._keep_time())

    async def probe(self) -> Status:
        loads = [] if self._hosted else self._device.loads()
        if len(loads) > 1:
            return Status(models={}, ranks=loads)
        return Status(models={}, load=next(iter(loads), None))

    async def generate(self, request: Request, receiver: Receiver) -> Finish:
        arrival = read_prompt(request)
        limit, wait_s = self._device.admit(arrival)
        if limit:
            receiver.rate_limits([limit])
        if wait_s:
            raise Overloaded("its tokens for this minute are spent", retry_after_s=wait_s)
        stream = _Stream(receiver, asyncio.get_running_loop().create_future())
        self._streams[stream] = sequence = Sequence(arrival, stream, [])
        self._device.start(sequence, request.rank)
        try:
            await stream.ended
        finally:
            sequence.stopped = True
            del self._streams[stream]
        usage = Usage(arrival.prompt_tokens, arrival.reply_tokens, sequence.cached_tokens)
        return Finish(["stop"], usage)

    async def close(self) -> None:
        if self._ticking:
            self._ticking.cancel()

    async def _keep_time(self) -> None:
        while True:
            now = time.monotonic()
            self._clock.run(until=now)
            self._clock.now = now
            for stream, sequence in self._streams.items():
                stream.deliver(len(sequence.arrivals), now)
            await asyncio.sleep(TICK_S)
