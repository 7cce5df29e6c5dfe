"""Carries updates through Redis or Valkey, which also keeps the spending against caps."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from laneway.cluster.budget_sync import BudgetSync, cap_key
from laneway.cluster.link import Transport
from laneway.cluster.update import ReplicaUpdate, encode
from laneway.config.storage import Coordination
from laneway.core.errors import SetupError
from laneway.core.files import read_keys

TIMEOUT_S = 1.5
CAPS_PER_TRIP = 50
# After its last change, a cap's spending is kept for longer than the longest window.
KEPT_S = 32 * 86_400


class RedisTransport(Transport):
    errors = RedisError, OSError

    def __init__(self, settings: Coordination) -> None:
        self._store = _client(settings)
        self._prefix = f"{settings.namespace}:1"
        # Unlike keys, channels are common to all of a server's databases.
        database = self._store.connection_pool.connection_kwargs.get("db", 0)
        self._channel = f"{self._prefix}:{database}"

    @contextlib.asynccontextmanager
    async def subscribed(self) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self._store.pubsub() as channel:
            async with asyncio.timeout(TIMEOUT_S):
                await channel.subscribe(self._channel)
                await channel.get_message(timeout=None)  # Its confirmation.
            yield (each["data"] async for each in channel.listen() if each["type"] == "message")

    async def publish(self, replica_updates: Sequence[ReplicaUpdate]) -> None:
        """Stores spending first, so that a newcomer either reads it or hears it."""
        pipeline = self._store.pipeline(transaction=False)
        for replica_update in replica_updates:
            for owner, update in replica_update.budgets.items():
                for cap in update.caps:
                    self._store_spent(pipeline, cap_key(owner, cap.unit, cap.window_s), cap.spent)
            pipeline.publish(self._channel, encode(replica_update))
        await _execute(pipeline)

    async def compare_caps(self, budget_sync: BudgetSync, before: float) -> None:
        due = budget_sync.to_compare(before)
        for start in range(0, len(due), CAPS_PER_TRIP):
            caps = due[start : start + CAPS_PER_TRIP]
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

    async def disconnect(self) -> None:
        await self._store.aclose()

    def _store_spent(self, pipeline: Any, key: str, spent: dict[str, float]) -> None:
        if spent:
            pipeline.zadd(f"{self._prefix}:{key}", spent, gt=True)
            pipeline.expire(f"{self._prefix}:{key}", KEPT_S)


def _client(settings: Coordination) -> Redis:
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
