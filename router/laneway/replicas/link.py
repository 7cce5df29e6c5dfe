"""Exchanges a member's bulletins with its peers, and finds them again if they are lost."""

import asyncio
import contextlib
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable

import msgspec

from laneway.replicas.budget_sync import BudgetSync
from laneway.replicas.bulletin import Bulletin, decode
from laneway.replicas.member import HEARTBEAT_S, Member
from laneway.telemetry.logs import describe_crash

# Each replica publishes at most this often, and less so among many, to bound what each must hear.
TICK_S, TICK_S_A_PEER = 0.005, 0.001
RETRY_S = 0.5
COMPARE_EVERY_S = 600.0

log = logging.getLogger(__name__)


class Transport(ABC):
    """It gives each bulletin to every member, its sender too."""

    #: Those that it raises in an outage.
    errors: tuple[type[Exception], ...] = (OSError,)

    @abstractmethod
    def subscribed(self) -> contextlib.AbstractAsyncContextManager[AsyncIterator[bytes]]: ...

    @abstractmethod
    async def publish(self, bulletin: Bulletin) -> None: ...

    async def compare_caps(self, budget_sync: BudgetSync, before: float) -> None:
        """Merges spending both ways with a store, so that one that comes back empty is filled."""
        return

    async def disconnect(self) -> None:
        return


class Link:
    def __init__(self, transport: Transport, member: Member, on_update: Callable[[], None]) -> None:
        self.member = member
        #: Why the store is not being heard. Empty while it is.
        self.error_message = "it has not been tried"
        self.tried = asyncio.Event()
        self._transport, self._on_update = transport, on_update

    async def run(self) -> None:
        """Exchanges bulletins until cancelled, and then says that it is leaving."""
        self.member.cut_off(time.monotonic(), time.time())
        try:
            while True:
                try:
                    await self._run_connected()
                except* Exception as failures:  # No fault here is worth the gateway's life.
                    self._lost(failures.exceptions[0])
                self.member.cut_off(time.monotonic(), time.time())
                self._on_update()
                with contextlib.suppress(*self._transport.errors):  # Closing TLS needs an answer.
                    await self._transport.disconnect()
                await asyncio.sleep(RETRY_S)
        finally:
            with contextlib.suppress(*self._transport.errors):
                if not self.error_message:
                    await self._publish(leaving=True)
            with contextlib.suppress(*self._transport.errors):
                await self._transport.disconnect()

    async def _run_connected(self) -> None:
        async with self._transport.subscribed() as messages:
            self.member.joined(time.monotonic())
            await self._publish()
            await self._transport.compare_caps(self.member.budget_sync, math.inf)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen(messages))
                group.create_task(self._keep_reviewing())
                await self._keep_publishing()

    async def _listen(self, messages: AsyncIterator[bytes]) -> None:
        async for message in messages:
            try:
                bulletin = decode(message)
            except (msgspec.DecodeError, UnicodeError):  # Another program's message.
                continue
            self.member.receive(bulletin, time.monotonic(), time.time())
            self._on_update()

    async def _keep_publishing(self) -> None:
        member = self.member
        while True:
            await self._publish()
            peers = len(member.peers)
            await asyncio.sleep(TICK_S + peers * TICK_S_A_PEER if peers else HEARTBEAT_S / 5)

    async def _keep_reviewing(self) -> None:
        await asyncio.sleep(HEARTBEAT_S)  # By then every peer has answered.
        member, unechoed = self.member, 0
        while True:
            member.review(time.monotonic(), time.time())
            self._on_update()
            if self.error_message:
                log.info("coordinating", extra={"replicas": len(member.peers) + 1})
            self.error_message, echo_at = "", member.echo_at
            self.tried.set()
            await self._transport.compare_caps(
                member.budget_sync, time.monotonic() - COMPARE_EVERY_S
            )
            await asyncio.sleep(1)
            unechoed = unechoed + 1 if member.echo_at == echo_at else 0
            if unechoed == 2:  # Once may be this process's own pause.
                raise TimeoutError

    async def _publish(self, leaving: bool = False) -> None:
        if bulletin := self.member.next_bulletin(time.monotonic(), time.time(), leaving):
            await self._transport.publish(bulletin)

    def _lost(self, error: BaseException) -> None:
        cause = str(error)[:200] or "no answer"
        if not self.error_message or not self.tried.is_set():
            crash = {} if isinstance(error, self._transport.errors) else describe_crash(error)
            log.warning("no coordination; keeping to a safe share", extra={"cause": cause} | crash)
        self.error_message = cause
        self.tried.set()
