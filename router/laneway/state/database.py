"""Opens and migrates the database, and runs each transaction off the event loop."""

import asyncio
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from laneway.core.errors import Overloaded, StorageError
from laneway.state import engines
from laneway.state.engines import LOCK_TIMEOUT_S
from laneway.state.threads import Threads
from laneway.state.versions import migrate

P = ParamSpec("P")
T = TypeVar("T")

MAX_WAITING = 1000
CALLS_PER_TENANT = 2
WARN_EVERY_S = 30.0

# Without these, a replica that froze in mid-transaction would block the others for hours.
_POSTGRES_TIMEOUTS = (
    f"SELECT set_config('idle_in_transaction_session_timeout', '{LOCK_TIMEOUT_S}s', true), "
    f"set_config('lock_timeout', '{2 * LOCK_TIMEOUT_S}s', true)"
)

log = logging.getLogger(__name__)


class Database:
    """The store at `state`, a folder or a PostgreSQL URL. Its faults all raise `Unavailable`."""

    def __init__(self, state: str, *, is_migrated: bool = False) -> None:
        """Child processes pass `is_migrated`, so that they cannot undo a rollback."""
        self.state = state
        self._file = file = engines.sqlite_file(state)
        self.engine = engines.sqlite_engine(file) if file else engines.postgres_engine(state)
        self._migrated, self._migrating = is_migrated, threading.Lock()
        self._readers = Threads(2, "store-read")
        self._own_readers: dict[str, Threads] = {}
        self._writers = Threads(1 if self._file else 3, "store-write")
        self._waiting = 0
        self._warned_at = -math.inf
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CALLS_PER_TENANT)
        )

    def of(self, tenant: str) -> "TenantDatabase":
        return TenantDatabase(self, self._turns[tenant])

    @property
    def exists(self) -> bool:
        """Whether the store exists. A gateway that is given nothing to keep writes nothing."""
        try:
            return self._migrated or not self._file or self._file.exists()
        except OSError:
            return True

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self._run(
            self._readers, False, lambda connection: work(connection, *args, **kwargs)
        )

    async def read_apart(
        self,
        purpose: str,
        work: Callable[Concatenate[Connection, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Reads on a thread that is kept for one purpose, so that no other read holds it up."""
        threads = self._own_readers.setdefault(purpose, Threads(1, f"store-{purpose}"))
        return await self._run(threads, False, lambda connection: work(connection, *args, **kwargs))

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Runs a write transaction. If it raises or is cancelled, it may still have committed."""
        return await self._run(
            self._writers, True, lambda connection: work(connection, *args, **kwargs)
        )

    @contextmanager
    def transaction(self, writes: bool) -> Iterator[Connection]:
        """Opens a blocking transaction, for code that is already off the event loop."""
        try:
            if not self._migrated:
                self._migrate()
            with self._begin(writes) as connection:
                yield connection
        except engines.FAULTS as error:
            cause = engines.cause_of(error)
            if (now := monotonic()) > self._warned_at + WARN_EVERY_S:
                self._warned_at = now
                log.warning("storage failed", extra={"cause": cause})
            raise StorageError(f"storage failed: {cause}", retry_after_s=2) from None

    async def empty_log(self) -> None:
        """Empties SQLite's log, which still has what was deleted, unless it is busy."""

        def checkpoint() -> None:
            with suppress(*engines.FAULTS), self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout = 100")
                try:
                    connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").all()
                finally:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_S * 1000}")

        if self._file:
            await self._writers.run(checkpoint)

    async def close(self) -> None:
        """Waits a while for the calls that are under way. One that hangs is left behind."""
        closing = (
            each.close() for each in (self._readers, self._writers, *self._own_readers.values())
        )
        if all(await asyncio.gather(*closing)):
            self.engine.dispose()

    async def _run(self, threads: Threads, writes: bool, work: Callable[[Connection], T]) -> T:
        def run() -> T:
            with self.transaction(writes) as connection:
                return work(connection)

        if self._waiting >= MAX_WAITING:
            raise Overloaded("storage has too many calls waiting", retry_after_s=2)
        self._waiting += 1
        try:
            return await threads.run(run)
        finally:
            self._waiting -= 1

    @contextmanager
    def _begin(self, writes: bool) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            if self._file:  # Upgrading a read transaction to a write fails instead of waiting.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            elif writes:
                connection.exec_driver_sql(_POSTGRES_TIMEOUTS)
            yield connection

    def _migrate(self) -> None:
        with self._migrating:
            if self._migrated:
                return
            if self._file:
                engines.make_private(self._file)
                if not self._file.exists():
                    self._file.touch(mode=0o600)
            with self._begin(writes=True) as connection:
                migrate(connection)
            self._migrated = True


@dataclass(slots=True)
class TenantDatabase:
    """Limits a tenant's concurrent calls, so that other tenants' calls are not starved."""

    _database: Database
    _turns: asyncio.Semaphore

    async def read(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._turns:
            return await self._database.read(work, *args, **kwargs)

    async def write(
        self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._turns:
            return await self._database.write(work, *args, **kwargs)
