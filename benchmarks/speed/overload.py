"""Offers calls at a fixed rate, whether or not they are answered, to a gateway that cannot keep up.

A real gRPC client would take more CPU than the gateway does, so this one speaks HTTP/2 by hand.
"""

import asyncio
import itertools
import statistics
import struct
from collections.abc import Callable
from time import monotonic

from benchmarks.speed.clients import HttpClient, Tally, messages
from benchmarks.speed.engine import MARK, MODEL
from benchmarks.speed.gateways import Stand
from laneway.client import GenerateRequest

DEADLINE_S = 2.0
CALLERS, OFFERED, CHAT_SHARE = 32, 3, 0.1
SETTLE_S, MEASURE_S = 6, 4
MAX_OPEN_CALLS = 7000

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW = 0, 1, 3, 4, 6, 8
_END = 1


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload


class RawGrpcClient(asyncio.Protocol):
    """It decodes no headers: a call that ends with no token counts as refused."""

    def __init__(self, class_in_metadata: bool) -> None:
        self._class_in_metadata = class_in_metadata
        self._streams = itertools.count(1, 2)
        self._calls: dict[int, tuple[Tally, asyncio.Future]] = {}
        self._unparsed = b""

    def connection_made(self, transport) -> None:
        self.transport = transport
        widest = _frame(_WINDOW, 0, 0, struct.pack(">I", 1 << 30))
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0) + widest)

    async def call(self, tally: Tally, conversation: list[dict], latency_class: str) -> None:
        path = "/laneway.v1.InferenceService/Generate"
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
        fields |= {"te": "trailers", "content-type": "application/grpc"}
        fields["grpc-timeout"] = f"{DEADLINE_S:.0f}S"
        if self._class_in_metadata:
            fields["x-laneway-class"] = latency_class
        block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()
        request = GenerateRequest(model=MODEL, messages=conversation, latency_class=latency_class)
        data, stream = request.SerializeToString(), next(self._streams)
        tally.sent_at = monotonic()
        self.transport.write(
            _frame(_HEADERS, 4, stream, block)
            + _frame(_DATA, _END, stream, struct.pack(">BI", 0, len(data)) + data)
        )
        self._calls[stream] = tally, (done := asyncio.get_running_loop().create_future())
        await done

    def data_received(self, data: bytes) -> None:
        data, at = self._unparsed + data, 0
        while len(data) >= at + 9:
            length, kind, flags, stream = struct.unpack(">IBBI", b"\0" + data[at : at + 9])
            if len(data) < at + 9 + length:
                break
            payload, at = data[at + 9 : at + 9 + length], at + 9 + length
            if kind in (_SETTINGS, _PING) and not flags:
                self.transport.write(_frame(kind, 1, 0, payload if kind == _PING else b""))
            elif kind == _DATA and stream in self._calls:
                self._calls[stream][0].note(payload.count(b" " + MARK))
            elif stream in self._calls and (kind == _RESET or (kind == _HEADERS and flags & _END)):
                tally, done = self._calls.pop(stream)
                tally.refused = not tally.tokens
                if not done.done():
                    done.set_result(None)
        self._unparsed = data[at:]

    async def close(self) -> None:
        self.transport.abort()


async def _capacity(client) -> float:
    """The calls answered per second, when a few callers each wait for their last."""
    ended, began_at = [], monotonic() + 1

    async def ask_again() -> None:
        while monotonic() < began_at + MEASURE_S:
            await client.call(tally := Tally(), messages(1, 1, 64), "interactive")
            ended.append(tally.first_at > began_at)

    await asyncio.gather(*(ask_again() for _ in range(CALLERS)))
    return sum(ended) / MEASURE_S


async def _offer(client, per_s: float, class_of: Callable[[int], str]) -> list:
    """Returns the class, tally and duration of each call that was due once things had settled."""
    calls, tasks, began_at = [], set(), monotonic()

    async def call(result: list) -> None:
        await client.call(result[1], messages(1, 1, 64), result[0])
        result[2] = monotonic() - result[2]

    for number in range(round(per_s * (SETTLE_S + MEASURE_S))):
        if (due_at := began_at + number / per_s) > monotonic() or not number % 64:
            await asyncio.sleep(max(0.001, due_at - monotonic()))
        result = [class_of(number), Tally(), due_at]
        if len(tasks) < MAX_OPEN_CALLS:
            tasks.add(task := asyncio.create_task(call(result)))
            task.add_done_callback(tasks.discard)
        if due_at > began_at + SETTLE_S:
            calls.append(result)
    if tasks:
        await asyncio.wait(tasks, timeout=DEADLINE_S)
    for task in list(tasks):
        task.cancel()
    return [(name, tally, seconds) for name, tally, seconds in calls if seconds < DEADLINE_S]


async def overload(stand: Stand) -> dict[str, float]:
    """One call in ten is a chat, and the rest are bulk work. Then all are chats."""

    async def connect(class_in_metadata: bool):
        if isinstance(stand.client, HttpClient):
            return stand.client
        loop, client = asyncio.get_running_loop(), RawGrpcClient(class_in_metadata)
        await loop.create_connection(lambda: client, "127.0.0.1", stand.client.port)
        return client

    def mixed(number: int) -> str:
        return "batch" if number % round(1 / CHAT_SHARE) else "interactive"

    before = await _capacity(await connect(True))
    figures = {"calls answered per second": before}
    loads = [("all chat", lambda _: "interactive", True), ("a tenth chat", mixed, True)]
    if not isinstance(stand.client, HttpClient):
        loads.append(("a tenth chat, class in the message", mixed, False))
    for load, class_of, class_in_metadata in loads:
        per_s = OFFERED * before
        ended = await _offer(client := await connect(class_in_metadata), per_s, class_of)
        await client.close()
        await asyncio.sleep(2)
        after = await _capacity(await connect(True))  # A shared host's speed drifts.
        capacity, before = (before + after) / 2, after
        good = [(name, seconds) for name, tally, seconds in ended if tally.tokens]
        chats = [seconds for name, seconds in good if name == "interactive"]
        refusals = [seconds for _, tally, seconds in ended if tally.refused]
        offered = per_s * MEASURE_S
        figures |= {
            f"{load}: goodput, % of capacity": 100 * len(good) / MEASURE_S / capacity,
            f"{load}: refused in time, %": 100 * len(refusals) / offered,
            f"{load}: median refusal, ms": 1e3 * statistics.median(refusals or [0]),
            f"{load}: median chat, ms": 1e3 * statistics.median(chats or [0]),
        }
        if class_of is mixed:
            figures[f"{load}: chats answered, %"] = 100 * len(chats) / CHAT_SHARE / offered
    return figures
