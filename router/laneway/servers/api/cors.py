"""Tells browsers which pages may call the HTTP server."""

import re

from laneway.config.servers import Cors
from laneway.servers.http.exchange import Exchange

_EXPOSED = (
    "x-request-id, request-id, retry-after, x-should-retry, x-laneway-backend, x-laneway-model, "
    "x-laneway-class, x-laneway-reason, x-laneway-omitted-tools, x-laneway-cost, "
    "x-laneway-budget-left"
)
_PREFLIGHT = {"access-control-allow-methods": "GET, POST, DELETE", "access-control-max-age": "600"}
_HEADER_NAMES = re.compile(r"[\w\-., ]{1,4096}", re.ASCII)


def allow_origin(exchange: Exchange, settings: Cors) -> bool:
    """Adds the headers that let an allowed page read the reply, and returns whether it may."""
    if not settings.origins:
        return False
    exchange.reply_headers["vary"] = "origin"
    origin = "*" if "*" in settings.origins else exchange.headers.get("origin", "")
    if is_allowed := origin in settings.origins:
        exchange.reply_headers["access-control-allow-origin"] = origin
        exchange.reply_headers["access-control-expose-headers"] = _EXPOSED
    return is_allowed


def answer_preflight(exchange: Exchange) -> None:
    """Allows whatever headers are asked for, since every SDK adds some of its own."""
    asked = exchange.headers.get("access-control-request-headers", "")
    allowed = {"access-control-allow-headers": asked} if _HEADER_NAMES.fullmatch(asked) else {}
    exchange.respond(204, _PREFLIGHT | allowed, b"")
