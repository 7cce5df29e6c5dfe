"""Exchanges a replica's updates with its peers, and reconnects to the store after an outage."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec

from laneway.cluster.budget_sync import BudgetSync
from laneway.cluster.member import HEARTBEAT_S, SETTLE_S, Member
from laneway.cluster.update import ReplicaUpdate, decode, encode
from laneway.telemetry.logs import describe_crash

# The interval between updates. It grows with the number of peers, to bound the traffic.
TICK_S, TICK_S_PER_PEER = 0.005, 0.001
RETRY_S = 0.5
COMPARE_EVERY_S = 600.0

log = logging.getLogger(__name__)


class Transport(ABC):
    """A store that delivers each update to every replica, including its sender."""

    #: The exceptions that the transport raises in an outage.
    errors: tuple[type[Exception], ...] = (OSError,)

    @abstractmethod
    def subscribed(self) -> contextlib.AbstractAsyncContextManager[AsyncIterator[bytes]]: ...

    @abstractmethod
    async def publish(self, updates: Sequence[ReplicaUpdate]) -> None: ...

    @abstractmethod
    async def compare_caps(self, budget_sync: BudgetSync, before: float) -> None:
        """Merges spending both ways with the store, which refills a store that has lost data."""

    @abstractmethod
    async def disconnect(self) -> None: ...


class Link:
    def __init__(
        self,
        member: Member,
        on_update: Callable[[], None],
        store: Transport | None,
        tell_siblings: Callable[[bytes], None] | None,
    ) -> None:
        self.member = member
        #: The reason that the store is unreachable, or "" while it works.
        self.error_message = "it has not been tried" if store else ""
        #: Set once the peers have had time to answer, or the store has failed.
        self.tried = asyncio.Event()
        self.has_read_store = False
        self._store, self._tell_siblings, self._on_update = store, tell_siblings, on_update
        #: The updates that are waiting to be published, while the store is connected.
        self._outbox: asyncio.Queue[ReplicaUpdate] | None = None

    async def run(self) -> None:
        """Exchanges updates until cancelled, and then says that it is leaving."""
        self.member.joined(time.monotonic())
        if self._store:
            self.member.cut_off(time.monotonic(), time.time())
        try:
            async with asyncio.TaskGroup() as group:
                if self._store:
                    group.create_task(self._keep_connected(self._store))
                group.create_task(self._keep_reviewing())
                await self._keep_publishing()
        finally:
            last = self._publish(leaving=True)
            if store := self._store:
                with contextlib.suppress(*store.errors):
                    if last and not self.error_message:
                        await store.publish([last])
                with contextlib.suppress(*store.errors):
                    await store.disconnect()

    def hear_sibling(self, message: bytes) -> None:
        self._receive(decode(message))

    def _receive(self, update: ReplicaUpdate) -> None:
        self.member.receive(update, time.monotonic(), time.time())
        self._on_update()

    def _publish(self, leaving: bool = False) -> ReplicaUpdate | None:
        if update := self.member.next_update(time.monotonic(), time.time(), leaving):
            if self._tell_siblings:
                self._tell_siblings(encode(update))
            if self._outbox:
                self._outbox.put_nowait(update)
        return update

    async def _keep_publishing(self) -> None:
        while True:
            self._publish()
            peers = len(self.member.peers)
            await asyncio.sleep(TICK_S + peers * TICK_S_PER_PEER if peers else HEARTBEAT_S / 5)

    async def _keep_reviewing(self) -> None:
        await asyncio.sleep(HEARTBEAT_S)  # By then every sibling has answered.
        while True:
            self.member.review(time.monotonic(), time.time())
            self._on_update()
            if not self._store:
                self.tried.set()
            await asyncio.sleep(1)

    async def _keep_connected(self, store: Transport) -> None:
        while True:
            try:
                await self._run_connected(store)
            except* Exception as failures:  # A fault here must not stop the gateway.
                self._lost(store, failures.exceptions[0])
            self._outbox = None
            if (task := asyncio.current_task()) and task.cancelling():
                return  # A task group that is cancelled as it fails raises only the failure.
            self.member.cut_off(time.monotonic(), time.time())
            self._on_update()
            with contextlib.suppress(*store.errors):  # Closing TLS needs an answer.
                await store.disconnect()
            await asyncio.sleep(RETRY_S)

    async def _run_connected(self, store: Transport) -> None:
        async with store.subscribed() as messages, asyncio.TaskGroup() as group:
            self.member.joined(time.monotonic())
            outbox = self._outbox = asyncio.Queue()
            self._publish()
            await store.publish([outbox.get_nowait()])
            group.create_task(self._listen(messages))
            group.create_task(self._keep_checking(store))
            while True:
                first = await outbox.get()
                await store.publish([first, *(outbox.get_nowait() for _ in range(outbox.qsize()))])

    async def _listen(self, messages: AsyncIterator[bytes]) -> None:
        member = self.member
        async for message in messages:
            try:
                update = decode(message)
            except (msgspec.DecodeError, UnicodeError):  # Another program's message.
                continue
            if update.sender == member.name or not member.is_sibling(update.sender):
                self._receive(update)

    async def _keep_checking(self, store: Transport) -> None:
        """Keeps the stored spending in step, and raises once the store has stopped echoing."""
        member, unechoed = self.member, 0
        await store.compare_caps(member.budget_sync, math.inf)
        await asyncio.sleep(HEARTBEAT_S)  # By then every peer has answered.
        if self.error_message:
            log.info("coordinating", extra={"replicas": len(member.peers) + 1})
        self.error_message, self.has_read_store = "", True
        self.tried.set()
        for seconds in itertools.count():
            echo_at = member.echo_at
            # A store that has come back empty is read again once the peers have filled it.
            before = math.inf if seconds == SETTLE_S else time.monotonic() - COMPARE_EVERY_S
            await store.compare_caps(member.budget_sync, before)
            await asyncio.sleep(1)
            unechoed = unechoed + 1 if member.echo_at == echo_at else 0
            if unechoed == 2:  # A single miss may be a pause of this process.
                raise TimeoutError

    def _lost(self, store: Transport, error: BaseException) -> None:
        cause = str(error)[:200] or "no answer"
        if not self.error_message or not self.tried.is_set():
            crash = {} if isinstance(error, store.errors) else describe_crash(error)
            log.warning("no coordination; keeping to a safe share", extra={"cause": cause} | crash)
        self.error_message = cause
        self.tried.set()
