"""Lists the items from which a stored response was generated, a page at a time."""

from typing import Any

from laneway.core.errors import InvalidRequest, NotFound, quote
from laneway.protocols.writer import Json
from laneway.servers.api.pages import listing, read_query
from laneway.servers.http.exchange import Exchange


def page_of_items(exchange: Exchange, response_id: str, items: list[Json]) -> Json:
    query, limit = read_query(exchange, usual=20, most=100)
    if (order := query.get("order", "desc")) not in ("asc", "desc"):
        raise InvalidRequest("order must be asc or desc", field="order")
    by_id = _by_id(response_id, items)
    ids = [*by_id] if order == "asc" else [*reversed(by_id)]
    if (after := query.get("after")) and after not in by_id:
        raise NotFound(f"the response has no input item {quote(after)}", field="after")
    start = ids.index(after) + 1 if after else 0
    return listing([_listed(name, by_id[name]) for name in ids[start : start + limit + 1]], limit)


def _by_id(response_id: str, items: list[Json]) -> dict[str, Json]:
    """Gives each item an id that no other has, since a client pages by the last id that it saw."""
    by_id: dict[str, Json] = {}
    own_prefix = f"item_{response_id.removeprefix('resp_')}_in"
    for place, item in enumerate(items):
        name = item.get("id")
        by_id[name if name and name not in by_id else f"{own_prefix}{place}"] = item
    return by_id


def _listed(name: str, item: Json) -> Json:
    """Writes an item in full, where a request may have given it in short."""
    kind, status = item.get("type") or "message", item.get("status") or "completed"
    listed = item | {"id": name, "type": kind, "status": status}
    if kind == "message":
        content = item["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        listed["content"] = [_part(part, item["role"]) for part in parts]
    return listed


def _part(part: dict[str, Any], role: str) -> Json:
    if part["type"] == "input_image":
        return {"detail": "auto"} | part
    if part["type"] not in ("text", "input_text", "output_text"):
        return part
    if role == "assistant":
        return {"annotations": []} | part | {"type": "output_text"}
    return part | {"type": "input_text"}
