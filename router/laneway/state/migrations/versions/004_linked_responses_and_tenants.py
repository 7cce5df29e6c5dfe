"""Records the tenants, and links each stored response to the one before in place of copying it.

The responses' table gets a new name, so that a replica that still expects copies fails, and cannot
take one turn for a whole conversation.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "004"
down_revision = "003"

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def upgrade() -> None:
    # A rollback leaves the tables in place, and the next upgrade finds them.
    op.create_table(
        "tenants",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("generation", sa.Integer, nullable=False),
        sa.Column("key_ids", sa.Text, nullable=False),
        sa.Column("removed", sa.Boolean, nullable=False),
        sa.Column("added_at", sa.Double, nullable=False),
        sa.Column("missing_since", sa.Double),
        if_not_exists=True,
    )
    linked = op.create_table(
        "linked_responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("previous_id", sa.Text),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("bytes", sa.BigInteger, nullable=False),
        sa.Column("conversation_bytes", sa.BigInteger, nullable=False),
        sa.Column("output", sa.LargeBinary, nullable=False),
        sa.Column("input", sa.LargeBinary, nullable=False),
        sa.Column("response", sa.LargeBinary, nullable=False),
        if_not_exists=True,
    )
    for name, columns in {
        "tenant": ["tenant", "created_at", "bytes"],
        "age": ["created_at"],
        "previous": ["previous_id"],
    }.items():
        op.create_index(f"linked_responses_by_{name}", linked.name, columns, if_not_exists=True)
    db = op.get_bind()
    if not sa.inspect(db).has_table("responses"):
        return
    if db.dialect.name == "postgresql":  # Or what a running replica stores meanwhile would be lost.
        db.exec_driver_sql("LOCK TABLE responses IN EXCLUSIVE MODE")
    copies = sa.Table("responses", sa.MetaData(), autoload_with=db)
    for row in _oldest_first(db, copies):
        db.execute(sa.insert(linked), _linked_row(db, copies, linked, row))
    op.drop_table("responses")


def _oldest_first(db: sa.Connection, copies: sa.Table) -> Iterator[Any]:
    """Yields one row at a time, since each may be tens of megabytes."""
    order = copies.c.created_at, copies.c.id
    first = sa.select(*order).order_by(*order).limit(1000)
    page = db.execute(first).all()
    while page:
        for _, name in page:
            yield db.execute(sa.select(copies).where(copies.c.id == name)).one()
        page = db.execute(first.where(sa.tuple_(*order) > tuple(page[-1]))).all()


def _linked_row(db: sa.Connection, copies: sa.Table, linked: sa.Table, row: Any) -> dict[str, Any]:
    """Links a response if its copy begins with the previous one's items, or else keeps the copy."""
    fields = _decode_fields(row.response)
    fields.pop("output", None)
    named_id = msgspec.json.decode(fields.get("previous_response_id", b"null"))
    previous = db.execute(
        sa.select(copies.c.history, copies.c.output, linked.c.conversation_bytes)
        .join(linked, linked.c.id == copies.c.id)
        .where(copies.c.id == (named_id or ""), copies.c.tenant == row.tenant)
    ).first()
    previous_id, own, earlier_bytes = None, row.history, 0
    if previous:
        arrays = previous.history, previous.output
        earlier = b"[" + b",".join(array[1:-1] for array in arrays if array != b"[]")
        if own.startswith((earlier + b",", earlier + b"]")):
            previous_id, earlier_bytes = named_id, previous.conversation_bytes
            own = b"[" + own[len(earlier) :].removeprefix(b",")
    response = msgspec.json.encode(fields)
    size = len(row.output) + len(own) + len(response)
    return {
        "id": row.id,
        "tenant": row.tenant,
        "previous_id": previous_id,
        "created_at": row.created_at,
        "bytes": size,
        "conversation_bytes": earlier_bytes + size,
        "output": row.output,
        "input": own,
        "response": response,
    }
