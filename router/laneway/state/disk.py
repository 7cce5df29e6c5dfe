"""How much more the database can hold."""

import math
import resource
import shutil
from pathlib import Path

from sqlalchemy import Connection

# SQLite needs room for its log even in order to delete.
RESERVED_BYTES = 12 << 20


def free_bytes(db: Connection) -> float:
    """Returns the room that is left on SQLite's disk. That of PostgreSQL is not known."""
    if db.dialect.name != "sqlite":
        return math.inf
    page_bytes, pages, free_pages = (
        int(db.exec_driver_sql(f"PRAGMA {name}").scalar_one())
        for name in ("page_size", "page_count", "freelist_count")
    )
    log = Path(f"{db.engine.url.database}-wal")  # The log's space is reused.
    room = shutil.disk_usage(log.parent).free + min(log.stat().st_size, RESERVED_BYTES)
    if (largest := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        room = min(room, largest - pages * page_bytes)
    return room + free_pages * page_bytes - RESERVED_BYTES
