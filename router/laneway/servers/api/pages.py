"""The query and the reply of a listing."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl

from laneway.core.errors import InvalidRequest
from laneway.servers.http.exchange import Exchange


def read_query(exchange: Exchange, usual: int, most: int) -> tuple[dict[str, str], int]:
    """Its fields, and how many items it asks for."""
    query = dict(parse_qsl(exchange.query))
    limit = query.get("limit", str(usual))
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= most):
        raise InvalidRequest(f"limit must be from 1 to {most:,}", field="limit")
    return query, int(limit)


def listing(items: Sequence[dict[str, Any]], limit: int) -> dict[str, Any]:
    """`items` has one more than `limit` if there are more."""
    shown = items[:limit]
    return {
        "object": "list",
        "data": shown,
        "first_id": shown[0]["id"] if shown else None,
        "last_id": shown[-1]["id"] if shown else None,
        "has_more": len(items) > limit,
    }
