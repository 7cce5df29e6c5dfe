"""Connects to SQLite or PostgreSQL, privately, and puts their errors into words."""

import os
import re
import ssl
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

import alembic.util
from sqlalchemy import URL, Engine, NullPool, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError, TimeoutError

from laneway.core.errors import SetupError
from laneway.core.hosts import is_loopback

FILE_NAME = "laneway.db"
LOCK_TIMEOUT_S = 20
#: The exceptions that a database raises when it cannot be used.
FAULTS = (DBAPIError, TimeoutError, OSError, alembic.util.CommandError)

_POSTGRES_OPTIONS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "20000",
    "keepalives_idle": "10",
    "fallback_application_name": "laneway",
}
_SQLITE_PRAGMAS = (
    "journal_mode = wal",
    "synchronous = full",
    f"journal_size_limit = {64 << 20}",
    "secure_delete = on",
)
_TLS_FAILURE = re.compile("certificate|does not support SSL")
_TLS_ADVICE = (
    "PostgreSQL off loopback is verified unless its URL has an sslmode. Add "
    "?sslrootcert=/path/to/ca.pem to name its CA, ?sslmode=require to encrypt without "
    "verifying, or ?sslmode=disable for no TLS"
)


def sqlite_file(state: str) -> Path | None:
    """Returns the database's file if `state` is a folder, and None if it is a URL."""
    return None if "://" in state else Path(state).expanduser().absolute() / FILE_NAME


def beside(file: Path, suffix: str) -> Path:
    """Returns the path of a file that SQLite keeps beside a database, such as its `-wal`."""
    return file.with_name(file.name + suffix)


def make_private(file: Path) -> None:
    """Makes the state's folder, and closes it and its files to other users: they hold prompts."""
    folder = file.parent
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(PermissionError, FileNotFoundError):  # A mounted volume may be another user's.
        everything = list(folder.iterdir())
        own = [each for each in everything if each.name.startswith(FILE_NAME)]
        for path in [*own, folder] if own == everything else own:
            if (mode := stat.S_IMODE(path.stat().st_mode)) & 0o077:
                path.chmod(mode & ~0o077)


def sqlite_engine(file: Path) -> Engine:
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


def plain_sqlite_engine(file: Path, *, writes: bool) -> Engine:
    """Opens a file that exists, and sets nothing in it. A reader never merges its `-wal` either."""
    query = {"uri": "true", "mode": "rw" if writes else "ro"}
    return create_engine(
        URL.create("sqlite", database=file.absolute().as_uri(), query=query),
        connect_args={"timeout": LOCK_TIMEOUT_S, "isolation_level": None},
        hide_parameters=True,
        poolclass=NullPool,
    )


def postgres_engine(state: str) -> Engine:
    try:
        url = make_url(state)
        query = _POSTGRES_OPTIONS | _tls_options(url) | dict(url.query)
        # PgBouncer may give a prepared statement's connection to another client.
        return create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            pool_pre_ping=True,
            hide_parameters=True,
            connect_args={"prepare_threshold": None},
        )
    except (ArgumentError, ValueError):
        raise SetupError("state: expected postgresql://USER@HOST:PORT/DATABASE") from None
    except ImportError:
        raise SetupError("state: PostgreSQL needs Laneway's `postgres` extra") from None


def is_tls_failure(error: Exception) -> bool:
    """Whether a connection failed because the server has no TLS, or could not be verified."""
    if not isinstance(error, OperationalError) or error.statement:
        return False
    return bool(_TLS_FAILURE.search(str(error.orig).partition("\n")[0]))


def cause_of(error: Exception) -> str:
    """Describes one of `FAULTS` for the log, omitting any text that could quote a prompt."""
    if isinstance(error, alembic.util.CommandError):
        return "it was written by a later version of Laneway"
    if isinstance(error, OSError):
        return f"{error.strerror}: {error.filename}"
    if not isinstance(error, DBAPIError):
        return "no connection is free"
    if not isinstance(error, OperationalError) and type(error).__name__ != "DatabaseError":
        return type(error.orig).__name__
    line = str(error.orig).partition("\n")[0]
    return f"{line}. {_TLS_ADVICE}" if is_tls_failure(error) else line


def _tls_options(url: URL) -> dict[str, str]:
    """Returns the options that verify a server off loopback, unless the operator chose others."""

    def given(name: str) -> str:
        return ",".join(url.normalized_query.get(name, ())) or os.getenv(f"PG{name.upper()}", "")

    names = ",".join(url.normalized_query.get("host", ())) or url.host or given("host")
    hosts = [host for host in f"{names},{given('hostaddr')}".split(",") if host]
    # SQLAlchemy takes `host=NAME:PORT` too. A path is a Unix socket's folder.
    is_local = all(
        host.startswith(("/", "@")) or is_loopback(host) or is_loopback(host.rpartition(":")[0])
        for host in hosts
    )
    if given("sslmode") or (is_local and (hosts or not given("service"))):
        return {}
    if given("sslrootcert") or _has_own_authorities():
        return {"sslmode": "verify-full"}
    # The libpq in psycopg's wheel has an OpenSSL of its own, which may not find the system's file.
    authorities = ssl.get_default_verify_paths().cafile or "system"
    return {"sslmode": "verify-full", "sslrootcert": authorities}


def _has_own_authorities() -> bool:
    """Whether the user has the file that libpq reads when no `sslrootcert` is given."""
    try:
        return (Path.home() / ".postgresql/root.crt").exists()
    except (RuntimeError, OSError):  # A container's user may have no home.
        return False
