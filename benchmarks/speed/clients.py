"""Callers that only count tokens and note when they came, so that they cost little themselves."""

import asyncio
import json
import os
from dataclasses import dataclass, field
from time import monotonic

import httptools

from benchmarks.speed.engine import MARK, MODEL
from laneway.client import AsyncClient, GenerateRequest, LanewayError

_KEY = f"x-api-key: {key}\r\n" if (key := os.environ.get("LANEWAY_API_KEY")) else ""


@dataclass
class Tally:
    """What one call has received so far."""

    sent_at: float = 0.0
    first_at: float = 0.0
    last_at: float = 0.0
    longest_gap_s: float = 0.0
    tokens: int = 0
    refused: bool = False
    begun: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def ttft_s(self) -> float:
        return self.first_at - self.sent_at

    def note(self, tokens: int) -> None:
        if tokens:
            now = monotonic()
            if self.tokens:
                self.longest_gap_s = max(self.longest_gap_s, now - self.last_at)
            else:
                self.first_at = now
                self.begun.set()
            self.tokens, self.last_at = self.tokens + tokens, now


def messages(tokens: int, rate: float, prompt_tokens: int, rest_at: float = 0) -> list[dict]:
    """Every prompt begins differently, and has escapes in it as real ones do."""
    line = 'She said "yes, the ninth one", and went on reading the report.\n'
    prompt = f"{monotonic()} {line * (prompt_tokens // 16)}{tokens}@{rate}@{rest_at}"
    return [{"role": "user", "content": prompt}]


class _Connection(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)
        self.done = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self.tally.note(data.count(MARK))
        self.parser.feed_data(data)

    def on_message_complete(self) -> None:
        self.tally.refused = self.parser.get_status_code() != 200
        self._end()

    def connection_lost(self, _) -> None:
        self._end()

    def _end(self) -> None:
        if not self.done.done():
            self.done.set_result(None)


# Each API's route, its name for the conversation, and its other fields.
APIS = {
    "chat": ("/v1/chat/completions", "messages", {}),
    "responses": ("/v1/responses", "input", {"store": False}),
    "messages": ("/v1/messages", "messages", {"max_tokens": 2**30}),
}


class HttpClient:
    def __init__(self, port: int, api: str = "chat") -> None:
        self.api, self._port = api, port
        self._route, self._history, self._fields = APIS[api]
        self._idle: list[_Connection] = []

    async def call(
        self, tally: Tally, conversation: list[dict], latency_class: str, **more: object
    ) -> None:
        loop = asyncio.get_running_loop()
        while self._idle and self._idle[-1].transport.is_closing():
            self._idle.pop()
        if not self._idle:
            self._idle.append(
                (await loop.create_connection(_Connection, "127.0.0.1", self._port))[1]
            )
        connection = self._idle.pop()
        fields = {"model": MODEL, "stream": True, self._history: conversation} | self._fields
        body = json.dumps(fields | more).encode()
        head = (
            f"POST {self._route} HTTP/1.1\r\nhost: localhost\r\n"
            f"x-laneway-class: {latency_class}\r\n{_KEY}"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        connection.tally, connection.done = tally, loop.create_future()
        tally.sent_at = monotonic()
        connection.transport.writelines([head.encode(), body])
        try:
            await connection.done
        except asyncio.CancelledError:
            connection.transport.abort()
            raise
        self._idle.append(connection)

    async def close(self) -> None:
        for connection in self._idle:
            connection.transport.abort()


class GrpcClient:
    def __init__(self, port: int) -> None:
        self.port, self._client = port, AsyncClient(f"127.0.0.1:{port}")

    async def call(self, tally: Tally, conversation: list[dict], latency_class: str) -> None:
        request = GenerateRequest(model=MODEL, messages=conversation, latency_class=latency_class)
        tally.sent_at, mark = monotonic(), MARK.decode()
        try:
            async for response in self._client.generate(request):
                tally.note(response.delta.text.count(mark))
        except LanewayError:
            tally.refused = True

    async def close(self) -> None:
        await self._client.close()


Client = HttpClient | GrpcClient
