"""What every route of the OpenAI API has: a request id, a key, and JSON replies and errors."""

import msgspec

from laneway.core.errors import GatewayError
from laneway.doors.http.exchange import Exchange
from laneway.protocols.openai.statuses import describe_error
from laneway.serving.caller import request_id, trace_context


class Responder:
    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.request_id = request_id(exchange.headers.get("x-request-id", ""))
        self.authorization = exchange.headers.get("authorization", "")
        self.traceparent = trace_context(exchange.headers.get("traceparent", ""))
        self.arrived_at = exchange.arrived_at
        self.size_bytes = len(exchange.body)

    def respond(self, status: int, headers: dict[str, str], body: bytes) -> None:
        own = {"content-type": "application/json", "x-request-id": self.request_id}
        self.exchange.respond(status, own | headers, body)

    def ok(self, value: object) -> None:
        self.respond(200, {}, msgspec.json.encode(value))

    def fail(self, error: GatewayError) -> None:
        """A reply that has begun is cut off, which its reader cannot take for its end."""
        if self.exchange.begun:
            self.exchange.abort()
            return
        status, headers, body = describe_error(error)
        self.exchange.keep_alive &= status != 503  # A new connection can reach another replica.
        self.respond(status, headers, body)
