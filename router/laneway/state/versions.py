"""Reads the version of a state's schema, and migrates it."""

import threading
from pathlib import Path

import alembic.command
import alembic.config
from alembic.runtime.migration import MigrationContext
from sqlalchemy import Connection

_MIGRATIONS = Path(__file__).with_name("migrations")
_ADVISORY_LOCK = 0x6C616E65776179
_migrating = threading.Lock()  # Alembic keeps its context in a global.


def schema_version(db: Connection) -> str | None:
    """Returns None for a database in which Laneway has stored nothing."""
    return MigrationContext.configure(db).get_current_revision()


def migrate(db: Connection, version: str = "head") -> None:
    """Migrates within the connection's transaction, while other processes wait their turn."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
    config = alembic.config.Config(attributes={"connection": db})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    with _migrating:
        alembic.command.upgrade(config, version)
