"""Keeps the responses of the Responses API, each for its tenant alone, as JSON."""

import asyncio
import contextlib
import logging
import re
import time
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select

from laneway.config.schema import ResponseSettings
from laneway.core.errors import GatewayError, InvalidRequest, OverQuota
from laneway.core.request import MAX_REQUEST_BYTES
from laneway.core.shares import FairShares
from laneway.state.database import Database
from laneway.state.disk import free_bytes
from laneway.state.tables import responses

# A reply's last event waits this long at most for its write, which then goes on behind it.
WAIT_FOR_WRITE_S = 1.0
MAX_UNWRITTEN_BYTES = 128 << 20
PURGE_EVERY_S = 30.0
ROWS_A_STEP = 200
# A tenant's oldest are removed each time that this share of its storage has been written.
TRIM_SHARE = 1 / 16

_ID = re.compile(r"resp_[0-9a-f]{32}")

log = logging.getLogger(__name__)


class StoredResponse(NamedTuple):
    #: Its output items, the whole object, and all the items that came before its output.
    output: bytes
    response: bytes
    history: bytes


class ResponseStore:
    def __init__(self, settings: ResponseSettings, database: Database) -> None:
        self.settings = settings
        self._database = database
        #: By tenant and id: what is still being written, and its write.
        self._unwritten: dict[tuple[str, str], tuple[StoredResponse, asyncio.Task[bool]]] = {}
        self._unwritten_bytes = FairShares(MAX_UNWRITTEN_BYTES)
        self._written_since_trim: Counter[str] = Counter()

    async def save(self, tenant: str, response_id: str, stored: StoredResponse) -> bool:
        """Stores a response, and returns false if it is known not to have been."""
        size = sum(map(len, stored))
        if size > self.settings.storage or not self._unwritten_bytes.fits(tenant, size):
            log.warning("a response was not stored", extra={"cause": "there is no room for it"})
            return False
        write = asyncio.create_task(self._write(tenant, response_id, stored, size))
        self._unwritten[tenant, response_id] = stored, write
        self._unwritten_bytes.add(tenant, size)
        await asyncio.wait([write], timeout=WAIT_FOR_WRITE_S)
        return not write.done() or write.result()

    async def load(self, tenant: str, ids: Collection[str], part: str) -> dict[str, bytes]:
        """Returns one field of `StoredResponse` for those of `ids` that the tenant has."""
        held = {each: self._unwritten.get((tenant, each)) for each in ids}
        found = {each: getattr(entry[0], part) for each, entry in held.items() if entry}
        wanted = [each for each in ids if each not in found and _ID.fullmatch(each)]
        if wanted and self._database.exists:
            found |= await self._database.of(tenant).read(_load, self._kept(tenant), wanted, part)
        return found

    async def delete(self, tenant: str, response_id: str) -> bool:
        """Returns whether the tenant had it."""
        if entry := self._unwritten.get((tenant, response_id)):
            await asyncio.wait([entry[1]])
        if not (_ID.fullmatch(response_id) and self._database.exists):
            return False
        removal = delete(responses).where(self._kept(tenant), responses.c.id == response_id)
        return await self._database.of(tenant).write(lambda db: db.execute(removal).rowcount > 0)

    async def keep_purging(self) -> None:
        database = self._database
        while True:
            await asyncio.sleep(PURGE_EVERY_S)
            expired = responses.c.created_at <= time.time() - self.settings.retention_s
            with contextlib.suppress(GatewayError):  # The job worker reports it.
                while database.exists and await database.write(_remove_some, expired):
                    await asyncio.sleep(0.05)

    async def flush(self) -> None:
        """Gives the writes that have begun a moment to end."""
        if writes := [write for _, write in self._unwritten.values()]:
            await asyncio.wait(writes, timeout=5 * WAIT_FOR_WRITE_S)

    async def _write(
        self, tenant: str, response_id: str, stored: StoredResponse, size: int
    ) -> bool:
        row = {"id": response_id, "tenant": tenant, "created_at": time.time(), "bytes": size}
        try:
            await self._database.of(tenant).write(self._save, tenant, size, row | stored._asdict())
        except GatewayError as error:
            log.warning("a response was not stored", extra={"cause": error.cause})
            return False
        finally:
            del self._unwritten[tenant, response_id]
            self._unwritten_bytes.add(tenant, -size)
        return True

    def _save(self, db: Connection, tenant: str, size: int, row: dict[str, object]) -> None:
        # A tenant may keep no more than the disk has free.
        storage, written = min(self.settings.storage, free_bytes(db)), self._written_since_trim
        if size > storage:
            raise OverQuota("the disk is full")
        db.execute(insert(responses), row)
        # The first write trims too, or a gateway that often restarts never would.
        if tenant not in written or written[tenant] + size >= storage * TRIM_SHARE:
            written[tenant] = 0
            _trim(db, tenant, storage)
        else:
            written[tenant] += size

    def _kept(self, tenant: str) -> ColumnElement[bool]:
        is_fresh = responses.c.created_at > time.time() - self.settings.retention_s
        return (responses.c.tenant == tenant) & is_fresh


def _load(db: Connection, kept: ColumnElement[bool], ids: list[str], part: str) -> dict[str, bytes]:
    wanted, column = kept & responses.c.id.in_(ids), responses.c[part]
    if len(ids) > 1:
        size = db.scalar(select(func.sum(func.length(column))).where(wanted)) or 0
        if size > MAX_REQUEST_BYTES:
            cause = f"the responses that it refers to are over {MAX_REQUEST_BYTES >> 20} MiB"
            raise InvalidRequest(cause, field="input")
    return dict(db.execute(select(responses.c.id, column).where(wanted)).all())


def _trim(db: Connection, tenant: str, to_bytes: float) -> None:
    own = responses.c.tenant == tenant
    newer = func.sum(responses.c.bytes).over(order_by=responses.c.created_at.desc())
    sums = select(responses.c.created_at, newer.label("bytes")).where(own).subquery()
    if last := db.scalar(select(func.max(sums.c.created_at)).where(sums.c.bytes > to_bytes)):
        db.execute(delete(responses).where(own, responses.c.created_at <= last))


def _remove_some(db: Connection, unwanted: ColumnElement[bool]) -> bool:
    some = select(responses.c.id).where(unwanted).limit(ROWS_A_STEP)
    return db.execute(delete(responses).where(responses.c.id.in_(some))).rowcount > 0
