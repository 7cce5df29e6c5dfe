"""Files, jobs, their lines and results, and the workers that hold leases."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "001"
down_revision = None


def _columns(kind: Any, names: str, key: bool = False, nullable: bool = False) -> list[Any]:
    return [
        sa.Column(name, kind, primary_key=key, autoincrement=False, nullable=nullable)
        for name in names.split()
    ]


def upgrade() -> None:
    op.create_table(
        "files",
        *_columns(sa.Text, "id", key=True),
        *_columns(sa.Text, "tenant name purpose"),
        *_columns(sa.BigInteger, "bytes"),
        *_columns(sa.Double, "created_at expires_at"),
        *_columns(sa.Boolean, "whole shows_errors"),
        *_columns(sa.Integer, "job_key", nullable=True),
    )
    op.create_index("files_by_tenant", "files", ["tenant", "created_at"])
    op.create_index("files_by_expiry", "files", ["expires_at"])
    op.create_table(
        "chunks",
        *_columns(sa.Text, "file_id", key=True),
        *_columns(sa.Integer, "number", key=True),
        *_columns(sa.LargeBinary, "data"),
    )
    op.create_table(
        "jobs",
        sa.Column("key", sa.Integer, primary_key=True),
        *_columns(sa.Text, "id tenant spec metadata file_id file_name state problem tuning"),
        *_columns(sa.Text, "idempotency_key tuned_model folder", nullable=True),
        *_columns(sa.BigInteger, "file_bytes owner output_bytes error_bytes"),
        *_columns(sa.BigInteger, "prompt_tokens completion_tokens cached_tokens reasoning_tokens"),
        *_columns(sa.Integer, "total succeeded failed problem_line"),
        *_columns(sa.Double, "created_at deadline keep_s keep_results_s cost_dollars"),
        *_columns(sa.Double, "started_at stopping_at ended_at", nullable=True),
        sqlite_autoincrement=True,
    )
    op.create_index("jobs_by_id", "jobs", ["id"], unique=True)
    op.create_index("jobs_by_tenant", "jobs", ["tenant", "key"])
    op.create_index("jobs_by_idempotency_key", "jobs", ["tenant", "idempotency_key"], unique=True)
    op.create_index("jobs_by_end", "jobs", ["ended_at"])
    op.create_index("jobs_by_tuned_model", "jobs", ["tenant", "tuned_model"], unique=True)
    op.create_index("jobs_by_folder", "jobs", ["folder"])
    # In SQLite a row's large column must come last, or reading the others would read it too.
    op.create_table(
        "lines",
        *_columns(sa.Integer, "job_key number", key=True),
        *_columns(sa.BigInteger, "owner"),
        *_columns(sa.Integer, "line bytes"),
        *_columns(sa.LargeBinary, "sort_key"),
        *_columns(sa.Text, "custom_id endpoint problem"),
        *_columns(sa.LargeBinary, "body"),
    )
    op.create_index("lines_in_turn", "lines", ["job_key", "owner", "sort_key", "number"])
    op.create_table(
        "results",
        *_columns(sa.Integer, "job_key number", key=True),
        *_columns(sa.Integer, "arrival line bytes"),
        *_columns(sa.Boolean, "succeeded"),
        *_columns(sa.Text, "custom_id backend"),
        *_columns(sa.LargeBinary, "json"),
    )
    op.create_index("results_by_arrival", "results", ["job_key", "arrival"], unique=True)
    op.create_table(
        "workers", *_columns(sa.BigInteger, "id", key=True), *_columns(sa.Double, "alive_until")
    )
