"""The routes of `/v1/responses`, which join its codec to the store."""

from typing import Any
from urllib.parse import parse_qs

import msgspec

from laneway.core.errors import (
    InvalidRequest,
    NotFound,
    PreviousResponseNotFound,
    Unsupported,
    quote,
)
from laneway.core.events import Reply
from laneway.core.request import MAX_REQUEST_BYTES, Call, parsed_size
from laneway.protocols.body import count_values, decode_body
from laneway.protocols.responses.replies import ResponseWriter, response_of_item
from laneway.protocols.responses.requests import ResponseRequest
from laneway.protocols.writer import encode
from laneway.servers.api.callers import HttpCaller
from laneway.servers.api.input_items import page_of_items
from laneway.servers.api.responder import Responder
from laneway.servers.http.exchange import Exchange
from laneway.serving.dispatcher import Dispatcher
from laneway.state.conversations import StoredResponse
from laneway.state.responses import ResponseStore

_decode_items = msgspec.json.Decoder(list[Any]).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ResponseCaller(HttpCaller):
    refers_to_state = True
    _writer: ResponseWriter

    def __init__(self, store: ResponseStore, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._store = store
        self._size_bytes, self._fetched_bytes = len(exchange.body), 0
        self._earlier: list[Any] = []
        self._referenced: dict[int, Any] = {}

    async def answer(self, dispatcher: Dispatcher) -> None:
        try:
            reply = await dispatcher.serve(self)
            with dispatcher.open_requests.finishing():
                await self._conclude(reply)
            self._finish(reply)
        finally:
            self.stop_pinging()

    async def fetch(self) -> None:
        tenant = self.permit.name
        self._request = ResponseRequest(decode_body(self.exchange.body, self.exchange.headers))
        if previous_id := self._request.previous_id:
            if not (earlier := await self._store.items(tenant, previous_id, with_output=True)):
                raise PreviousResponseNotFound(_why_missing(self._store, "response", previous_id))
            self._grow(earlier)
            await self.permit.take_turn(self._fetched_bytes)
            self._earlier = _decode_items(earlier)
        if references := self._request.references:
            owners = set(map(response_of_item, references.values()))
            outputs = await self._store.outputs(tenant, owners)
            items = {each["id"]: each for json in outputs for each in _decode_items(json)}
            for place, item_id in references.items():
                if item_id not in items:
                    cause = _why_missing(self._store, "item", item_id)
                    raise NotFound(cause, field=f"input[{place}].id")
                self._grow(encode(items[item_id]))
                self._referenced[place] = items[item_id]

    def read(self) -> Call:
        request = self._request
        call = self._note_omitted(
            request.read(self.exchange.headers, self._earlier, self._referenced)
        )
        is_stored = request.asks_to_store and self._store.settings.store
        self._writer = ResponseWriter(request.echo(), request.toolbox, is_stored)
        self._previous_id = request.previous_id or None
        self._input = encode(request.history[len(self._earlier) :]) if is_stored else b""
        del self._request, self._earlier, self._referenced
        return call

    async def _conclude(self, reply: Reply) -> None:
        """Stores the response before its last event, after which the next call may come at once."""
        writer = self._writer
        if self._streaming:
            self.route(reply.route)
        events = writer.conclude(reply)
        if self._streaming:
            self.exchange.write(events)
        if writer.response["store"]:
            rest = {name: value for name, value in writer.response.items() if name != "output"}
            stored = StoredResponse(
                rest["id"], self._previous_id, self._input, encode(writer.output), encode(rest)
            )
            writer.response["store"] = await self._store.save(self.permit.name, stored)

    def _grow(self, json: bytes) -> None:
        """Counts something stored as part of the request."""
        self._size_bytes += len(json)
        if self._size_bytes > MAX_REQUEST_BYTES:
            cause = (
                f"with its stored history, a request may be at most {MAX_REQUEST_BYTES >> 20} MiB"
            )
            raise InvalidRequest(cause, field="input")
        self._fetched_bytes += parsed_size(json, count_values(json))
        self.permit.hold("history", self._fetched_bytes)


async def retrieve(store: ResponseStore, responder: Responder, name: str) -> None:
    if parse_qs(responder.exchange.query.lower()).get("stream") == ["true"]:
        raise Unsupported("stream is not served for a stored response", field="stream")
    if not (found := await store.response(responder.permit.name, name)):
        raise NotFound(_why_missing(store, "response", name))
    response, output = found
    responder.permit.hold("reply", 2 * (len(response) + len(output)))
    responder.ok(_decode_fields(response) | {"output": msgspec.Raw(output)})


async def input_items(store: ResponseStore, responder: Responder, name: str) -> None:
    if not (items := await store.items(responder.permit.name, name, with_output=False)):
        raise NotFound(_why_missing(store, "response", name))
    await responder.permit.take_turn(len(items))
    responder.permit.hold("reply", parsed_bytes := parsed_size(items, count_values(items)))
    await responder.permit.take_turn(parsed_bytes - len(items))
    responder.ok(page_of_items(responder.exchange, name, _decode_items(items)))


async def delete(store: ResponseStore, responder: Responder, name: str) -> None:
    if (followers := await store.delete(responder.permit.name, name)) is None:
        raise NotFound(_why_missing(store, "response", name))
    reply: dict[str, object] = {"id": name, "object": "response.deleted", "deleted": True}
    if followers:
        reply["retained_for"] = followers
        reply["message"] = (
            "This response can no longer be retrieved or followed, but its input and output are "
            "kept as part of the conversation of the later responses that follow it. They are "
            "erased once those are deleted or have expired."
        )
    responder.ok(reply)


def _why_missing(store: ResponseStore, kind: str, name: str) -> str:
    why = "it was not stored, or has expired or been deleted"
    if not store.settings.store:
        why = "this gateway stores none, so send the whole conversation with `store: false`"
    return f"there is no {kind} {quote(name)}: {why}"
