"""The stored responses of the Responses API, and the spending against caps."""

import sqlalchemy as sa
from alembic import op

revision = "002"
down_revision = "001"


def upgrade() -> None:
    # A rollback leaves the tables in place, and the next upgrade finds them.
    op.create_table(
        "responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("bytes", sa.BigInteger, nullable=False),
        sa.Column("output", sa.LargeBinary, nullable=False),
        sa.Column("response", sa.LargeBinary, nullable=False),
        sa.Column("history", sa.LargeBinary, nullable=False),
        if_not_exists=True,
    )
    op.create_index(
        "responses_by_tenant", "responses", ["tenant", "created_at", "bytes"], if_not_exists=True
    )
    op.create_index("responses_by_age", "responses", ["created_at"], if_not_exists=True)
    op.create_table(
        "spending",
        sa.Column("cap", sa.Text, primary_key=True),
        sa.Column("entry", sa.Text, primary_key=True),
        sa.Column("amount", sa.Double, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        if_not_exists=True,
    )
    op.create_index("spending_by_change", "spending", ["updated_at"], if_not_exists=True)
    op.create_index("spending_by_expiry", "spending", ["expires_at"], if_not_exists=True)
