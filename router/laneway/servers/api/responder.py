"""What every route of the HTTP server has: a request id, a key, and JSON replies and errors."""

from collections.abc import Mapping

import msgspec

from laneway.core.errors import GatewayError, Saturated
from laneway.protocols.anthropic import errors as anthropic
from laneway.protocols.responses.requests import FIELD_NAMES
from laneway.protocols.statuses import error_body, status_and_headers
from laneway.servers.http.exchange import Exchange
from laneway.serving.caller import request_id, trace_context
from laneway.serving.permits import Permit

_SHED_STATUS, _SHED_HEADERS = status_and_headers(Saturated())
_SHED_BODIES = error_body(Saturated()), anthropic.error_body(Saturated(), _SHED_STATUS)


class Responder:
    permit: Permit
    headers: Mapping[str, str]

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.arrived_at, headers = exchange, exchange.arrived_at, exchange.headers
        self.headers = headers
        self.request_id = request_id(headers.get("x-request-id", ""))
        if exchange.permit:
            self.permit = exchange.permit
        if "traceparent" in headers:
            self.traceparent = trace_context(headers["traceparent"])
        self.is_anthropic = exchange.path.startswith("/v1/messages") or (
            "anthropic-version" in headers and exchange.path.startswith("/v1/models")
        )
        exchange.reply_headers["x-request-id"] = self.request_id
        if self.is_anthropic:
            exchange.reply_headers["request-id"] = self.request_id

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        self.exchange.respond(status, {"content-type": "application/json"} | headers, body)

    def ok(self, value: object) -> None:
        self.respond(200, {}, msgspec.json.encode(value))

    def shed(self) -> None:
        """Fails it as `Saturated`, in words that were encoded beforehand."""
        self.respond(_SHED_STATUS, _SHED_HEADERS, _SHED_BODIES[self.is_anthropic])

    def fail(self, error: GatewayError, status: int = 0) -> None:
        """Answers in the route's own shape, with the error's status unless one is given.

        A reply that has begun is cut off, which its reader cannot take for its end.
        """
        if self.exchange.begun:
            self.exchange.abort()
            return
        own_status, headers = status_and_headers(error)
        status = status or own_status
        if self.is_anthropic:
            body = anthropic.error_body(error, status)
        else:
            renamed = FIELD_NAMES if self.exchange.path.startswith("/v1/responses") else {}
            body = error_body(error, renamed.get(error.field, ""))
        self.exchange.keep_alive &= status != 503  # A new connection can reach another replica.
        self.respond(status, headers, body)
