"""Gives an issued key limits of its own, and keeps usage by end user."""

import sqlalchemy as sa
from alembic import op

revision = "005"
down_revision = "004"


def upgrade() -> None:
    # A rollback leaves both in place, and the next upgrade finds them.
    if "limits" not in {each["name"] for each in sa.inspect(op.get_bind()).get_columns("api_keys")}:
        op.add_column("api_keys", sa.Column("limits", sa.Text))
    names = "backend tenant key_id model latency_class end_user"
    counts = "requests errors prompt_tokens cached_tokens completion_tokens"
    op.create_table(
        "usage_by_user",
        sa.Column("hours", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("hour", sa.Integer, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Text, primary_key=True) for name in names.split()),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts.split()),
        sa.Column("dollars", sa.Double, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sqlite_with_rowid=False,
        if_not_exists=True,
    )
