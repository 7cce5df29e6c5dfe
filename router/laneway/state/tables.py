"""The current tables. Each change needs a migration, and a test checks that the two agree."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Connection,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)
from sqlalchemy.dialects import postgresql, sqlite

schema = MetaData()


def _required(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _key(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, primary_key=True, autoincrement=False) for name in names.split()]


files = Table(
    "files",
    schema,
    *_key(Text, "id"),
    *_required(Text, "tenant name purpose"),
    *_required(BigInteger, "bytes"),
    *_required(Double, "created_at expires_at"),
    *_required(Boolean, "whole shows_errors"),
    Column("job_key", Integer),
    Index("files_by_tenant", "tenant", "created_at"),
    Index("files_by_expiry", "expires_at"),
)

chunks = Table(
    "chunks",
    schema,
    *_key(Text, "file_id"),
    *_key(Integer, "number"),
    *_required(LargeBinary, "data"),
)

jobs = Table(
    "jobs",
    schema,
    Column("key", Integer, primary_key=True),
    *_required(Text, "id tenant spec metadata file_id file_name state problem tuning"),
    *(Column(name, Text) for name in ("idempotency_key", "tuned_model", "folder")),
    *_required(BigInteger, "file_bytes owner output_bytes error_bytes"),
    *_required(BigInteger, "prompt_tokens completion_tokens cached_tokens reasoning_tokens"),
    *_required(Integer, "total succeeded failed problem_line"),
    *_required(Double, "created_at deadline keep_s keep_results_s cost_dollars"),
    *(Column(name, Double) for name in ("started_at", "stopping_at", "ended_at")),
    Index("jobs_by_id", "id", unique=True),
    Index("jobs_by_tenant", "tenant", "key"),
    Index("jobs_by_idempotency_key", "tenant", "idempotency_key", unique=True),
    Index("jobs_by_end", "ended_at"),
    Index("jobs_by_tuned_model", "tenant", "tuned_model", unique=True),
    Index("jobs_by_folder", "folder"),
    sqlite_autoincrement=True,
)

# A line stays here until the transaction that stores its result.
lines = Table(
    "lines",
    schema,
    *_key(Integer, "job_key number"),
    *_required(BigInteger, "owner"),
    *_required(Integer, "line bytes"),
    *_required(LargeBinary, "sort_key"),
    *_required(Text, "custom_id endpoint problem"),
    *_required(LargeBinary, "body"),
    Index("lines_in_turn", "job_key", "owner", "sort_key", "number"),
)

results = Table(
    "results",
    schema,
    *_key(Integer, "job_key number"),
    *_required(Integer, "arrival line bytes"),
    *_required(Boolean, "succeeded"),
    *_required(Text, "custom_id backend"),
    *_required(LargeBinary, "json"),
    Index("results_by_arrival", "job_key", "arrival", unique=True),
)

workers = Table("workers", schema, *_key(BigInteger, "id"), *_required(Double, "alive_until"))

# A response has only its own items, and stays for as long as another follows it.
responses = Table(
    "linked_responses",
    schema,
    *_key(Text, "id"),
    *_required(Text, "tenant"),
    Column("previous_id", Text),
    *_required(Double, "created_at"),
    *_required(BigInteger, "bytes conversation_bytes"),
    *_required(LargeBinary, "output input response"),
    Index("linked_responses_by_tenant", "tenant", "created_at", "bytes"),
    Index("linked_responses_by_age", "created_at"),
    Index("linked_responses_by_previous", "previous_id"),
)

spending = Table(
    "spending",
    schema,
    *_key(Text, "cap entry"),
    *_required(Double, "amount updated_at expires_at"),
    Index("spending_by_change", "updated_at"),
    Index("spending_by_expiry", "expires_at"),
)


def _usage(name: str, groups: str) -> Table:
    """Defines a usage table, with hourly and daily rows. `hour` counts hours since 1970."""
    return Table(
        name,
        schema,
        *_key(Integer, "hours hour"),
        *_key(Text, groups),
        *_required(BigInteger, "requests errors prompt_tokens cached_tokens completion_tokens"),
        *_required(Double, "dollars seconds"),
        sqlite_with_rowid=False,
    )


usage = _usage("usage", "backend tenant key_id model latency_class")
# The part of `usage` that named an end user. It is kept apart, since it can be far larger.
usage_by_user = _usage("usage_by_user", "backend tenant key_id model latency_class end_user")

# A row is for the day that begins at its `hour`.
hardware_costs = Table(
    "hardware_costs",
    schema,
    *_key(Integer, "hour"),
    *_key(Text, "backend"),
    *_required(Double, "dollars counted_until"),
)

api_keys = Table(
    "api_keys",
    schema,
    *_key(Text, "id"),
    *_required(Text, "tenant name"),
    *_required(LargeBinary, "hash"),
    *_required(Double, "created_at"),
    *_required(Boolean, "revoked"),
    Column("ends_at", Double),
    Column("limits", Text),
)

# Each tenant that has been configured, so that one that is removed and added again is noticed.
tenants = Table(
    "tenants",
    schema,
    *_key(Text, "name"),
    *_required(Integer, "generation"),
    *_required(Text, "key_ids"),
    *_required(Boolean, "removed"),
    *_required(Double, "added_at"),
    Column("missing_since", Double),
)

drains = Table("drains", schema, *_key(Text, "backend"), *_required(Double, "since"))

counters = Table(
    "counters",
    schema,
    *_key(Text, "name"),
    *_required(BigInteger, "value"),
    *_required(Double, "updated_at"),
)


def upsert(db: Connection, table: Table) -> sqlite.Insert | postgresql.Insert:
    return sqlite.insert(table) if db.dialect.name == "sqlite" else postgresql.insert(table)


def key_outlasts(moment: float) -> ColumnElement[bool]:
    return api_keys.c.ends_at.is_(None) | (api_keys.c.ends_at > moment)
