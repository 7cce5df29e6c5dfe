"""An emulated engine that costs next to nothing. Usage: python -m benchmarks.speed.engine PORT...

A prompt that ends with `TOKENS@RATE@TIME` gets that many tokens: the first at once, and from that
time on the rest at that rate a second. Each is an event in vLLM's shape, and has a write of its own
unless the engine is late. `FIRST_TOKEN_S` delays the first. A request with `"seed":500` fails.
"""

import asyncio
import heapq
import itertools
import json
import os
import re
import sys
from time import monotonic

import httptools
import uvloop

MODEL = "m"
MARK = b"~"  # Once in each token and nowhere else, so that a client can count without parsing.

_ORDER = re.compile(rb'(\d+)@([\d.]+)@([\d.]+)"')
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
_FAILURE = b"HTTP/1.1 500 Internal Server Error\r\ncontent-length: 0\r\n\r\n"
_FIRST_TOKEN_S = float(os.environ.get("FIRST_TOKEN_S", 0))
_MODELS = json.dumps({"object": "list", "data": [{"id": MODEL}]}).encode()


def _event(delta: dict | None, finish: str | None = None, **more: object) -> bytes:
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    head = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1}
    chunk = head | {"model": MODEL, "choices": [] if delta is None else [choice]} | more
    return _framed(b"data: %b\n\n" % json.dumps(chunk, separators=(",", ":")).encode())


def _framed(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


_OPENING = _HEAD + _event({"role": "assistant", "content": ""})
_TOKENS = [_event({"content": f" {MARK.decode()}{n}"}) for n in range(100)]
_FINISH = _event({}, "stop")
_due: list[tuple[float, int, "Caller"]] = []
_order = itertools.count()


class Caller(asyncio.Protocol):
    def connection_made(self, transport) -> None:
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)
        self.tail, self.size = b"", 0

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, piece: bytes) -> None:
        self.tail, self.size = self.tail[-2048:] + piece[-2048:], self.size + len(piece)

    def on_message_complete(self) -> None:
        if self.parser.get_method() == b"GET":
            head = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(_MODELS)
            self.transport.write(head + _MODELS)
            return
        if b'"seed":500' in self.tail:
            self.tail, self.size = b"", 0
            self.transport.write(_FAILURE)
            return
        order = _ORDER.search(self.tail)
        self.total, self.rate, rest_at = map(float, order.groups()) if order else (1, 1, 0)
        self.prompt_tokens, self.tail, self.size = self.size // 4, b"", 0
        if _FIRST_TOKEN_S:
            asyncio.get_running_loop().call_later(_FIRST_TOKEN_S, self.begin, rest_at)
        else:
            self.begin(rest_at)

    def begin(self, rest_at: float) -> None:
        self.began, self.sent = max(monotonic(), rest_at), 0
        self.send(self.began, _OPENING)

    def send(self, now: float, before: bytes = b"") -> None:
        if self.transport.is_closing():
            return
        if (
            self.transport.get_write_buffer_size()
        ):  # The gateway is behind; the engine waits for it.
            self.began = now - (self.sent - 1) / self.rate
        else:
            upto = int(min(self.total, (now - self.began) * self.rate + 1.001, self.sent + 256))
            events = [before, *(_TOKENS[n % 100] for n in range(self.sent, upto))]
            self.sent = upto
            if upto == self.total:
                usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": upto}
                events += _FINISH, _event(None, usage=usage), _framed(b"data: [DONE]\n\n")
                events.append(b"0\r\n\r\n")
            self.transport.write(b"".join(events))
        if self.sent < self.total:
            next_at = max(self.began + self.sent / self.rate, now + 1e-6)
            heapq.heappush(_due, (next_at, next(_order), self))


async def serve(ports: list[int]) -> None:
    for port in ports:
        await asyncio.get_running_loop().create_server(Caller, "127.0.0.1", port, backlog=4096)
    while True:
        await asyncio.sleep(0.001)
        for sent in itertools.count(1):
            if not _due or _due[0][0] > (now := monotonic()):
                break
            heapq.heappop(_due)[2].send(now)
            if sent % 50 == 0:  # New requests get a turn.
                await asyncio.sleep(0)


if __name__ == "__main__":
    uvloop.run(serve([int(port) for port in sys.argv[1:]]))
