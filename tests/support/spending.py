"""What a gateway in another process has stored of its spending."""

import contextlib
import sqlite3


def stored_spending(state):
    """Returns the sum over all caps in a SQLite state folder, or 0 if it has no tables yet."""
    with (
        contextlib.suppress(sqlite3.OperationalError),
        contextlib.closing(sqlite3.connect(f"file:{state}/laneway.db?mode=ro", uri=True)) as db,
    ):
        return db.execute("SELECT total(amount) FROM spending").fetchone()[0]
    return 0
