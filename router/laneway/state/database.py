"""Opens and migrates the database, and runs each transaction off the event loop."""

import asyncio
import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any, Concatenate, ParamSpec, TypeVar

import alembic.command
import alembic.config
import alembic.util
from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, TimeoutError

from laneway.core.errors import Overloaded, SetupError, StorageError
from laneway.state.threads import Threads

P = ParamSpec("P")
T = TypeVar("T")

MAX_WAITING = 1000
LOCK_TIMEOUT_S = 20
CALLS_A_TENANT = 2
WARN_EVERY_S = 30.0

_POSTGRES_OPTIONS = {"connect_timeout": "5", "tcp_user_timeout": "20000", "keepalives_idle": "10"}
# Or a replica that froze or vanished in mid-transaction would hold up all the others for hours.
_POSTGRES_TIMEOUTS = (
    f"SELECT set_config('idle_in_transaction_session_timeout', '{LOCK_TIMEOUT_S}s', true), "
    f"set_config('lock_timeout', '{2 * LOCK_TIMEOUT_S}s', true)"
)
_SQLITE_PRAGMAS = (
    "journal_mode = wal",
    "synchronous = full",
    f"journal_size_limit = {64 << 20}",
)
_MIGRATIONS = Path(__file__).with_name("migrations")
_MIGRATION_LOCK = 0x6C616E65776179
_migrating = threading.Lock()  # Alembic keeps its context in a global.

log = logging.getLogger(__name__)


class Database:
    """The store at `state`, a folder or a PostgreSQL URL. Its faults all raise `Unavailable`."""

    def __init__(self, state: str) -> None:
        self.state = state
        self._file = None if "://" in state else Path(state).expanduser().absolute() / "laneway.db"
        self.engine = _sqlite(self._file) if self._file else _postgres(state)
        self._migrated = False
        self._readers = Threads(2, "store-read")
        self._own_readers: dict[str, Threads] = {}
        self._writers = Threads(1 if self._file else 3, "store-write")
        self._waiting = 0
        self._warned_at = -math.inf
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(CALLS_A_TENANT)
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
        except (DBAPIError, TimeoutError, OSError, alembic.util.CommandError) as error:
            if (now := monotonic()) > self._warned_at + WARN_EVERY_S:
                self._warned_at = now
                log.warning("storage failed", extra={"cause": _cause(error)})
            raise StorageError(f"storage failed: {_cause(error)}", retry_after_s=2) from None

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
            if self._file:  # A reader that turned writer would fail at once, and not wait its turn.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            elif writes:
                connection.exec_driver_sql(_POSTGRES_TIMEOUTS)
            yield connection

    def _migrate(self) -> None:
        with _migrating:
            if self._migrated:
                return
            if self._file:
                self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not self._file.exists():  # It will hold prompts.
                    self._file.touch(mode=0o600)
            config = alembic.config.Config()
            scripts = str(_MIGRATIONS)
            config.set_main_option("script_location", scripts.replace("%", "%%"))
            with self._begin(writes=True) as connection:
                if not self._file:
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
                config.attributes["connection"] = connection
                alembic.command.upgrade(config, "head")
            self._migrated = True


@dataclass(slots=True)
class TenantDatabase:
    """Makes only a few of a tenant's calls at once, so that others' are not queued behind all."""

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


def _sqlite(file: Path) -> Engine:
    engine = create_engine(
        URL.create("sqlite", database=str(file)),
        connect_args={"timeout": LOCK_TIMEOUT_S, "isolation_level": None},
        hide_parameters=True,
    )

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: object) -> None:
        if connection.execute("PRAGMA page_count").fetchone() == (0,):  # It takes the write lock.
            connection.execute("PRAGMA auto_vacuum = incremental")
        for pragma in _SQLITE_PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres(state: str) -> Engine:
    try:
        url = make_url(state)
        url = url.set(drivername="postgresql+psycopg", query=_POSTGRES_OPTIONS | dict(url.query))
        # PgBouncer may give a prepared statement's connection to another client.
        unprepared = {"prepare_threshold": None}
        return create_engine(url, pool_pre_ping=True, hide_parameters=True, connect_args=unprepared)
    except (ArgumentError, ValueError):
        raise SetupError("state: expected postgresql://USER@HOST:PORT/DATABASE") from None
    except ImportError:
        raise SetupError("state: PostgreSQL needs Laneway's `postgres` extra") from None


def _cause(error: Exception) -> str:
    """Describes a storage error for the log. One about a statement could quote a prompt."""
    if isinstance(error, alembic.util.CommandError):
        return "it was written by a later version of Laneway"
    if isinstance(error, OSError):
        return f"{error.strerror}: {error.filename}"
    if isinstance(error, DBAPIError):
        safe = isinstance(error, OperationalError) or type(error).__name__ == "DatabaseError"
        return str(error.orig).partition("\n")[0] if safe else type(error.orig).__name__
    return "no connection is free"
