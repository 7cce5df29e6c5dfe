"""Finds a state that is damaged, or a server that cannot be trusted, before it is used."""

import sqlite3
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from laneway.core.errors import SetupError
from laneway.state import engines

SQLITE_MAGIC = b"SQLite format 3\0"

# The header's byte that is 2 in a database that has ever had a write-ahead log.
_JOURNAL_BYTE = 18


def check_state(state: str) -> None:
    """Raises if the state is damaged or fails TLS. A state that is only unreachable passes."""
    try:
        if not (file := engines.sqlite_file(state)):
            engine = engines.postgres_engine(state)
            engine.connect().close()
            engine.dispose()
        elif damage := damage_of(file):
            raise SetupError(
                f"state: {file} is damaged: {damage}.\nRun `laneway restore BACKUP --state "
                f"{file.parent} --force`, or move the folder away to start with an empty state."
            )
    except engines.FAULTS as error:
        if engines.is_tls_failure(error):
            raise SetupError(f"state: {engines.cause_of(error)}") from None


def damage_of(file: Path) -> str:
    """Returns what is wrong with a SQLite database, or "". It reads the whole file.

    This process must have no connection to the file, since closing the file would drop its locks.
    """
    log = engines.beside(file, "-wal")
    has_log, header = bool(read_header(log)), read_header(file)
    if has_log and header[_JOURNAL_BYTE : _JOURNAL_BYTE + 1] != b"\2":
        return f"{log.name} belongs to another database, as when a backup is copied beside it"
    if not header:
        return ""
    try:
        with engines.plain_sqlite_engine(file, writes=False).connect() as db:
            found = str(db.exec_driver_sql("PRAGMA integrity_check(1)").scalar_one())
    except DBAPIError as error:
        if not is_corruption(error):
            raise
        found = str(error.orig)
    return "" if found == "ok" else found.rpartition("***\n")[2]


def is_corruption(error: DBAPIError) -> bool:
    code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def read_header(file: Path) -> bytes:
    """Returns as much of a file as SQLite's header takes, or nothing if there is no such file."""
    try:
        with file.open("rb") as opened:
            return opened.read(100)
    except FileNotFoundError:
        return b""
