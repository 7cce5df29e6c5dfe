"""Keeps the responses of the Responses API, each for its tenant alone, within its limits."""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Collection
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection

from laneway.config.storage import ResponseSettings
from laneway.core.errors import GatewayError, OverQuota, StorageError
from laneway.state import conversations
from laneway.state.clock import purge_time
from laneway.state.conversations import StoredResponse
from laneway.state.database import Database
from laneway.state.disk import free_bytes

# A reply's last event waits this long at most for its write, and then says `store: false`.
WAIT_FOR_WRITE_S = 5.0
PURGE_EVERY_S = 30.0
# A tenant's bytes are recounted each time that this share of its quota has been written.
RECOUNT_SHARE = 1 / 16

_ID = re.compile(r"resp_[0-9a-f]{32}")
_TOO_LATE = "the state did not answer in time"

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Tally:
    """A tenant's bytes when they were last counted, and those that this process has added since."""

    counted: int
    added: int = 0


class ResponseStore:
    def __init__(self, settings: ResponseSettings, database: Database) -> None:
        self.settings = settings
        self._database = database
        self._writes: set[asyncio.Task[bool]] = set()
        self._tallies: dict[str, _Tally] = {}

    async def save(self, tenant: str, stored: StoredResponse) -> bool:
        """Stores a response, even if its caller leaves. Returns true only once it is committed."""
        write = asyncio.create_task(self._write(tenant, stored))
        self._writes.add(write)
        write.add_done_callback(self._writes.discard)
        return await asyncio.shield(write)

    async def response(self, tenant: str, name: str) -> tuple[bytes, bytes] | None:
        """Returns a response without its output, and the output."""
        if not self._may_have(name):
            return None
        return await self._database.of(tenant).read(
            conversations.response, self._visible(tenant), name
        )

    async def items(self, tenant: str, name: str, *, with_output: bool) -> bytes | None:
        """Returns a JSON array of a conversation's items, up to the response that is named."""
        if not self._may_have(name):
            return None
        return await self._database.of(tenant).read(
            conversations.items, self._visible(tenant), name, with_output
        )

    async def outputs(self, tenant: str, ids: Collection[str]) -> list[bytes]:
        """Returns a JSON array of output items for each of `ids` that the tenant has."""
        if not (wanted := list(filter(self._may_have, ids))):
            return []
        return await self._database.of(tenant).read(
            conversations.outputs, self._visible(tenant), wanted
        )

    async def delete(self, tenant: str, name: str) -> list[str] | None:
        """Deletes a response. Returns the ids that follow it, or None if it is not found."""
        if not self._may_have(name):
            return None
        followers = await self._database.of(tenant).write(
            conversations.delete_one, self._visible(tenant), name
        )
        if followers is not None:
            await self._database.empty_log()
        return followers

    async def keep_purging(self) -> None:
        while True:
            await asyncio.sleep(PURGE_EVERY_S)
            with contextlib.suppress(GatewayError):  # The job worker reports it.
                while self._database.exists and await self._database.write(self._purge_some):
                    await asyncio.sleep(0.05)

    async def flush(self) -> None:
        """Waits for the writes that have begun."""
        if self._writes:
            await asyncio.wait(self._writes)

    async def _write(self, tenant: str, stored: StoredResponse) -> bool:
        deadline = time.monotonic() + WAIT_FOR_WRITE_S
        try:
            async with asyncio.timeout(WAIT_FOR_WRITE_S):
                await self._database.of(tenant).write(self._add, tenant, stored, deadline)
        except (GatewayError, TimeoutError) as error:
            cause = error.cause if isinstance(error, GatewayError) else _TOO_LATE
            log.warning("a response was not stored", extra={"cause": cause})
            return False
        return True

    def _add(self, db: Connection, tenant: str, stored: StoredResponse, deadline: float) -> None:
        storage, free, tally = self.settings.storage, free_bytes(db), self._tallies.get(tenant)
        is_due = (
            not tally
            or tally.counted > storage
            or tally.counted + tally.added + stored.size > free
            or tally.added + stored.size >= min(storage, free) * RECOUNT_SHARE
        )
        # This leaves room for other tenants. A full disk may be temporary, so nothing is evicted.
        if is_due and conversations.used_bytes(db, tenant) + stored.size > free:
            raise OverQuota("a tenant may keep no more than the disk has free")
        conversations.add(db, tenant, stored, storage, time.time())
        if is_due:
            self._evict_some(db, tenant, stored.id)
        elif tally:
            tally.added += stored.size
        if time.monotonic() > deadline:  # Its caller has been told that it is not stored.
            self._tallies.pop(tenant, None)
            raise StorageError(_TOO_LATE)

    def _evict_some(self, db: Connection, tenant: str, spared_id: str = "") -> int:
        if not conversations.take_eviction_turn(db, tenant):
            return 0
        used = conversations.used_bytes(db, tenant)
        excess = used - self.settings.storage
        freed = conversations.evict_some(db, tenant, excess, spared_id) if excess > 0 else 0
        self._tallies[tenant] = _Tally(used - freed)
        return freed

    def _purge_some(self, db: Connection) -> bool:
        """Removes a little of what is expired or over a limit, and returns whether it did."""
        if conversations.purge_some(db, purge_time() - self.settings.retention_s):
            return True
        storage = self.settings.storage
        over = [tenant for tenant, tally in self._tallies.copy().items() if tally.counted > storage]
        return any(self._evict_some(db, tenant) for tenant in over)

    def _may_have(self, name: str) -> bool:
        return bool(_ID.fullmatch(name)) and self._database.exists

    def _visible(self, tenant: str) -> ColumnElement[bool]:
        return conversations.visible(tenant, time.time() - self.settings.retention_s)
