"""The admin port's routes. None shows a key or a prompt."""

import time
from collections.abc import Collection
from importlib.resources import files
from typing import Protocol
from urllib.parse import parse_qsl

import msgspec
from msgspec.structs import replace

from laneway.admin.ledger import Spending
from laneway.admin.reports import RequestReport
from laneway.config.schema import Config
from laneway.core.errors import Forbidden, Unauthenticated
from laneway.servers.admin.access import Access, access_of
from laneway.servers.http.connection import Handler
from laneway.servers.http.exchange import Exchange
from laneway.serving.pacing import RefusalPacer
from laneway.telemetry.gauges import gauge_lines
from laneway.telemetry.history import History
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.snapshot import Snapshot

_STATUS, _SPENDING, _REQUESTS = (
    f"/page/{each}.json" for each in ("status", "spending", "requests")
)
MAX_SEARCH_CHARS = 200
_TEXT = {"content-type": "text/plain; charset=utf-8", "x-content-type-options": "nosniff"}
_EXPOSITION = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
    "json": "application/json",
}
# Model names come from backends. With Trusted Types, the browser refuses to take any as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)


class Observed(Protocol):
    """A gateway, or the supervisor of several workers."""

    config: Config
    metrics: Metrics
    history: History

    async def why_unready(self, needs_backend: bool = True) -> str: ...

    async def snapshot(self) -> Snapshot | None:
        """Returns None until it has started. It also brings the others up to date."""

    def recent_requests(self) -> list[RequestReport]: ...

    async def find_requests(self, request_id: str) -> list[RequestReport]: ...

    async def search_requests(self, text: str) -> list[RequestReport]: ...

    async def spending(self) -> Spending | None: ...


class AdminHandler(Handler):
    upload_routes: Collection[tuple[str, str]] = ()
    max_body_bytes = 64 << 10

    def __init__(self, gateway: Observed) -> None:
        self._gateway, self._page = gateway, _read_page()
        self._refusals = RefusalPacer()

    def screen(self, exchange: Exchange, body_bytes: int) -> None:
        """It lets everything in."""

    async def handle(self, exchange: Exchange) -> None:
        if exchange.refusal:
            return _say(exchange, exchange.refusal_status or 500, exchange.refusal)
        if exchange.path == "/healthz":
            return _say(exchange, 200, "ok")
        try:
            access = await access_of(exchange, self._gateway.config)
        except Forbidden as error:
            if exchange.path != "/readyz":  # Envoy's probe has a cluster's name for its host.
                return _say(exchange, 403, error)
            return await self._readiness(exchange, tells_cause=False)
        except Unauthenticated as error:
            await self._refusals.wait("")
            if exchange.path == _STATUS:
                exchange.reply_headers["www-authenticate"] = "Bearer"
                return _say(exchange, 401, error)
            access = "needs_key"  # Alerts must outlast a change of the key.
        return await self._route(exchange, access)

    async def _route(self, exchange: Exchange, access: Access) -> None:
        if (path := exchange.path) == "/metrics":
            now = await self._snapshot(access)
            gauges = gauge_lines(now) if now else ()
            parts = await self._gateway.metrics.render(gauges, with_tenants=access == "full")
            await exchange.respond_in_parts(_EXPOSITION, parts)
        elif path == "/readyz":
            await self._readiness(exchange, tells_cause=True)
        elif path == _STATUS:
            now = await self._snapshot(access)
            exchange.respond(200 if now else 503, _headers(path), await self._status(now, access))
        elif path in (_SPENDING, _REQUESTS) and access != "full":
            _say(exchange, 403, "this needs the admin key")
        elif path == _SPENDING:
            spending = await self._gateway.spending() if self._gateway.config.admin else None
            exchange.respond(200, _headers(path), msgspec.json.encode(spending))
        elif path == _REQUESTS:
            exchange.respond(200, _headers(path), await self._requests(exchange.query))
        elif path in self._page:
            exchange.respond(200, *self._page[path])
        else:
            _say(exchange, 404, "Laneway's admin port serves /, /metrics, /healthz and /readyz.")

    async def _readiness(self, exchange: Exchange, tells_cause: bool) -> None:
        if cause := await self._gateway.why_unready(exchange.query != "backends=ignore"):
            _say(exchange, 503, cause if tells_cause else "not ready")
        else:
            _say(exchange, 200, "ok")

    async def _snapshot(self, access: Access) -> Snapshot | None:
        now = await self._gateway.snapshot()
        if now and access != "full":
            return replace(now, tenant_budgets={}, tenant_caps=[], tenant_rate_limits=[])
        return now

    async def _requests(self, query: str) -> bytes:
        """Encodes the requests with an id, or if there are none, those that match its words."""
        text = dict(parse_qsl(query)).get("find", "").strip()[:MAX_SEARCH_CHARS]
        found = await self._gateway.find_requests(text) or await self._gateway.search_requests(text)
        return msgspec.json.encode([replace(each, key_id="") for each in found])

    async def _status(self, now: Snapshot | None, access: Access) -> bytes:
        """Encodes the status page's data, whose shape may change in any release."""
        recent, requests = self._gateway.history.view(), []
        if access == "full":
            requests = [replace(each, key_id="") for each in self._gateway.recent_requests()]
        else:
            points = [replace(each, dollars=0.0) for each in recent.points]
            recent = replace(recent, points=points, dollars={}, tenant_dollars={})
        status = {
            "access": access,
            "unready": await self._gateway.why_unready(),
            "has_ledger": bool(self._gateway.config.admin),
            "now": now,
            "recent": recent,
            "requests": requests,
            "time": time.time(),
        }
        return msgspec.json.encode(status)


def _say(exchange: Exchange, status: int, text: object) -> None:
    exchange.respond(status, _TEXT, f"{text}\n".encode())


def _read_page() -> dict[str, tuple[dict[str, str], bytes]]:
    page = {
        f"/page/{file.name}": (_headers(file.name), file.read_bytes())
        for file in (files("laneway.servers.admin") / "page").iterdir()
        if file.name.rpartition(".")[2] in _MEDIA_TYPES
    }
    page["/"] = page.pop("/page/index.html")
    return page


def _headers(name: str) -> dict[str, str]:
    return {
        "content-type": f"{_MEDIA_TYPES[name.rpartition('.')[2]]}; charset=utf-8",
        "content-security-policy": _POLICY,
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
