"""The admin port's routes. It asks for no key, and shows no key or prompt."""

import time
from collections.abc import Collection
from importlib.resources import files
from typing import Protocol

import msgspec
from msgspec.structs import replace

from laneway.admin.reports import RequestReport
from laneway.doors.http.exchange import Exchange
from laneway.telemetry.gauges import gauge_lines
from laneway.telemetry.history import History
from laneway.telemetry.metrics import Metrics
from laneway.telemetry.snapshot import Snapshot

_TEXT = {"content-type": "text/plain; charset=utf-8"}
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

    metrics: Metrics
    history: History

    async def why_unready(self, needs_backend: bool = True) -> str: ...

    async def snapshot(self) -> Snapshot | None:
        """Returns None until it has started. It also brings the others up to date."""

    def recent_requests(self) -> list[RequestReport]: ...


class AdminDoor:
    upload_routes: Collection[tuple[str, str]] = ()
    max_body_bytes = 64 << 10

    def __init__(self, gateway: Observed) -> None:
        self._gateway, self._page = gateway, _read_page()

    def screen(self, exchange: Exchange, body_bytes: int) -> None:
        """It lets everything in."""

    async def handle(self, exchange: Exchange) -> None:
        match exchange.path:
            case _ if exchange.refusal:
                status = exchange.refusal_status or 500
                exchange.respond(status, _TEXT, f"{exchange.refusal}\n".encode())
            case "/metrics":
                gauges = gauge_lines(now) if (now := await self._gateway.snapshot()) else ()
                parts = await self._gateway.metrics.render(gauges)
                await exchange.respond_in_parts(_EXPOSITION, parts)
            case "/healthz":
                exchange.respond(200, _TEXT, b"ok\n")
            case "/readyz":
                cause = await self._gateway.why_unready(exchange.query != "backends=ignore")
                exchange.respond(503 if cause else 200, _TEXT, f"{cause or 'ok'}\n".encode())
            case "/page/status.json" as path:
                now = await self._gateway.snapshot()
                exchange.respond(200 if now else 503, _headers(path), await self._status(now))
            case path if path in self._page:
                exchange.respond(200, *self._page[path])
            case _:
                index = b"Laneway's admin port serves /, /metrics, /healthz and /readyz.\n"
                exchange.respond(404, _TEXT, index)

    async def _status(self, now: Snapshot | None) -> bytes:
        """Encodes the status page's data, whose shape may change in any release."""
        status = {
            "unready": await self._gateway.why_unready(),
            "now": now,
            "recent": self._gateway.history.view(),
            "requests": [replace(each, key_id="") for each in self._gateway.recent_requests()],
            "time": time.time(),
        }
        return msgspec.json.encode(status)


def _read_page() -> dict[str, tuple[dict[str, str], bytes]]:
    page = {
        f"/page/{file.name}": (_headers(file.name), file.read_bytes())
        for file in (files("laneway.doors.admin") / "page").iterdir()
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
