"""Carries a member's bulletins through Redis or Valkey, and finds the store again if it is lost."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from laneway.config.schema import Coordination
from laneway.core.errors import SetupError
from laneway.core.files import read_keys
from laneway.replicas.budget_sync import cap_key
from laneway.replicas.bulletin import Bulletin
from laneway.replicas.member import HEARTBEAT_S, Member
from laneway.telemetry.logs import describe_crash

# Each replica publishes at most this often, and less so among many, to bound what each must hear.
TICK_S, TICK_S_A_PEER = 0.005, 0.001
TIMEOUT_S = 1.5
RETRY_S = 0.5
COMPARE_EVERY_S = 600.0
CAPS_A_TRIP = 50

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Bulletin).decode

log = logging.getLogger(__name__)


class Link:
    def __init__(
        self, settings: Coordination, member: Member, on_update: Callable[[], None]
    ) -> None:
        self.member = member
        #: Why the store is not being heard. Empty while it is.
        self.error_message = "it has not been tried"
        self.tried = asyncio.Event()
        self._on_update = on_update
        self._store = store_client(settings)
        self._prefix = f"{settings.namespace}:1"
        # Unlike keys, channels are common to all of a server's databases.
        database = self._store.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"{self._prefix}:{database}"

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
                with contextlib.suppress(RedisError, OSError):  # Closing TLS needs an answer.
                    await self._store.connection_pool.disconnect()
                await asyncio.sleep(RETRY_S)
        finally:
            with contextlib.suppress(RedisError, OSError):
                if not self.error_message:
                    await self._publish(leaving=True)
            with contextlib.suppress(RedisError, OSError):
                await self._store.aclose()

    async def _run_connected(self) -> None:
        async with self._store.pubsub() as channel:
            async with asyncio.timeout(TIMEOUT_S):
                await channel.subscribe(self._channel)
                await channel.get_message(timeout=None)  # Its confirmation.
            self.member.joined(time.monotonic())
            await self._publish()
            await self._compare_caps(math.inf)
            async with asyncio.TaskGroup() as group:
                group.create_task(self._listen(channel))
                group.create_task(self._keep_reviewing())
                await self._keep_publishing()

    async def _listen(self, channel: PubSub) -> None:
        async for message in channel.listen():
            if message["type"] == "message":
                try:
                    bulletin = _decode(message["data"])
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
            await self._compare_caps(time.monotonic() - COMPARE_EVERY_S)
            await asyncio.sleep(1)
            unechoed = unechoed + 1 if member.echo_at == echo_at else 0
            if unechoed == 2:  # Once may be this process's own pause.
                raise TimeoutError

    async def _publish(self, leaving: bool = False) -> None:
        """Publishes a bulletin. Spending is stored first, so a newcomer reads it or hears it."""
        if not (bulletin := self.member.next_bulletin(time.monotonic(), time.time(), leaving)):
            return
        pipeline = self._store.pipeline(transaction=False)
        for owner, update in bulletin.budgets.items():
            for cap in update.caps:
                self._store_spent(pipeline, cap_key(owner, cap.unit, cap.window_s), cap.spent)
        pipeline.publish(self._channel, _encode(bulletin))
        await _execute(pipeline)

    async def _compare_caps(self, before: float) -> None:
        """Merges spending with the store both ways, so that one that comes back empty is filled."""
        budget_sync = self.member.budget_sync
        due = budget_sync.to_compare(before)
        for start in range(0, len(due), CAPS_A_TRIP):
            caps = due[start : start + CAPS_A_TRIP]
            pipeline = self._store.pipeline(transaction=False)
            for key, _, known in caps:
                self._store_spent(pipeline, key, known)
            for key, _, _ in caps:
                pipeline.zrange(f"{self._prefix}:{key}", 0, -1, withscores=True)
            replies = await _execute(pipeline)
            for (key, cap, _), stored in zip(caps, replies[-len(caps) :], strict=True):
                entries = {name.decode("latin-1"): amount for name, amount in stored}
                if expired := budget_sync.compared(cap, entries, time.monotonic(), time.time()):
                    pipeline.zrem(f"{self._prefix}:{key}", *(n.encode("latin-1") for n in expired))
            await _execute(pipeline)

    def _store_spent(self, pipeline: Any, key: str, spent: dict[str, float]) -> None:
        if spent:
            pipeline.zadd(f"{self._prefix}:{key}", spent, gt=True)
            pipeline.expire(f"{self._prefix}:{key}", 2 * 86_400)

    def _lost(self, error: BaseException) -> None:
        cause = str(error)[:200] or "no answer"
        if not self.error_message or not self.tried.is_set():
            crash = {} if isinstance(error, RedisError | OSError) else describe_crash(error)
            log.warning("no coordination; keeping to a safe share", extra={"cause": cause} | crash)
        self.error_message = cause
        self.tried.set()


def store_client(settings: Coordination) -> Redis:
    password = read_keys(settings.password_env, None, "coordination")
    options: dict[str, Any] = {"password": password[0]} if password else {}
    options |= {"socket_timeout": None, "socket_connect_timeout": TIMEOUT_S}
    try:
        client = Redis.from_url(settings.url, protocol=2, retry=Retry(NoBackoff(), 0), **options)
        # This tries the options, and connects to nothing.
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, ValueError, RedisError) as error:
        raise SetupError(f"coordination: an option in the URL cannot be used: {error}") from None
    if client.connection_pool.connection_kwargs.get("decode_responses"):
        raise SetupError("coordination: messages are binary, so leave out `decode_responses`")
    return client


async def _execute(pipeline: Any) -> Any:
    async with asyncio.timeout(TIMEOUT_S):
        return await pipeline.execute()
