"""What a careless tenant, or a caller with no key, does. Usage: loads.py NAME HTTP GRPC SECONDS"""

import asyncio
import contextlib
import json
import resource
import struct
import sys
from collections import Counter

import grpc
import uvloop

from benchmarks.speed.clients import messages
from laneway.client import GenerateRequest

MIB = 1 << 20
GENERATE = "/laneway.v1.InferenceService/Generate"
HEALTH = "/grpc.health.v1.Health/Check"

answers = Counter()


def chat(tokens=1, rate=1, padding=0, **fields):
    history = [{"role": "user", "content": "x" * padding}, *messages(tokens, rate, 16)]
    return json.dumps({"model": "m", "stream": True} | fields | {"messages": history}).encode()


async def post(key, body, unsent=0, reads=True):
    """Sends a request again and again on one connection, for as long as that stays open."""
    reader, writer = await asyncio.open_connection(*HTTP.split(":"))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: {key}\r\n"
    try:
        while True:
            writer.write(f"{head}content-length: {len(body) + unsent}\r\n\r\n".encode())
            for start in range(0, len(body), MIB):
                writer.write(memoryview(body)[start : start + MIB])
                await writer.drain()
            if unsent or not reads:
                await asyncio.Event().wait()
            reply = await reader.readuntil(b"\r\n\r\n")
            answers[reply[9:12].decode()] += 1
            if b"chunked" in reply:
                while not (await reader.read(MIB) or b"0\r\n\r\n").endswith(b"0\r\n\r\n"):
                    pass
            else:
                await reader.readexactly(int(reply.split(b"content-length: ")[1].split()[0]))
            if b"connection: close" in reply:
                return
    finally:
        writer.transport.abort()


async def idle(head=b""):
    reader, writer = await asyncio.open_connection(*HTTP.split(":"))
    with contextlib.closing(writer):
        writer.write(head)
        await reader.read()
        await asyncio.sleep(2)


async def call(channel, key, message):
    replies = channel.unary_stream(GENERATE)(message, metadata=[("x-api-key", key)])
    with contextlib.suppress(grpc.RpcError):
        async for _ in replies:
            pass
    answers[(await replies.code()).name] += 1


async def unfinished_call(key, path):
    """Sends 30 MiB of a longer message, in HTTP/2 by hand, as fast as flow control allows."""

    def frame(kind, flags, stream, payload=b""):
        return struct.pack(">IBBI", len(payload), kind, flags, stream)[1:] + payload

    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
    fields |= {"te": "trailers", "content-type": "application/grpc", "x-api-key": key}
    block = "".join(f"\0{chr(len(k))}{k}{chr(len(v))}{v}" for k, v in fields.items()).encode()
    reader, writer = await asyncio.open_connection(*GRPC.split(":"))
    with contextlib.closing(writer):
        writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frame(1, 4, 1, block))
        writer.write(frame(0, 0, 1, struct.pack(">BI", 0, 31 * MIB)))
        windows, initial, left = [65_530, 65_530], 65_535, 30 * MIB
        while True:
            while (size := min(left, 16_384, *windows)) > 0:
                writer.write(frame(0, 0, 1, bytes(size)))
                windows, left = [each - size for each in windows], left - size
            length, kind, flags, stream = struct.unpack(
                ">IBBI", b"\0" + await reader.readexactly(9)
            )
            payload = await reader.readexactly(length)
            if kind == 8:
                windows[stream] += int.from_bytes(payload)
            elif kind in (4, 6) and not flags:
                writer.write(frame(kind, 1, 0, payload if kind == 6 else b""))
                if kind == 4 and (wanted := dict(struct.iter_unpack(">HI", payload)).get(4)):
                    windows[1], initial = windows[1] + wanted - initial, wanted
            elif kind in (1, 3) and flags | (kind == 3):
                answers["ended"] += 1
                return await asyncio.sleep(1)


def over_grpc(callers, key, message, compression=None):
    channel = grpc.aio.insecure_channel(GRPC, compression=compression)
    return callers, call, channel, key, message


def small_call():
    return GenerateRequest(model="m", messages=messages(1, 1, 16)).SerializeToString()


# Each returns how many callers there are, and what each does.
LOADS = {
    "No key: 64 unfinished gRPC calls of 30 MiB": lambda: (64, unfinished_call, "", GENERATE),
    "The same, to the health service": lambda: (64, unfinished_call, "", HEALTH),
    "The same, with a key": lambda: (64, unfinished_call, "loud", GENERATE),
    "No key: 64 unfinished HTTP bodies of 31 MiB": lambda: (64, post, "", bytes(31 * MIB), 1),
    "No key: 9,000 connections with half their headers": lambda: (
        9000,
        idle,
        b"GET / HTTP/1.1\r\nx: " + b"y" * 30_000,
    ),
    "16 million empty gRPC messages, gzipped": lambda: over_grpc(
        4, "loud", b"\x12\x00" * 16_000_000, grpc.Compression.Gzip
    ),
    "Forty bodies of 31 MiB": lambda: (40, post, "loud", chat(100, 1, 31 * MIB)),
    "Four of 1.9 million tiny values": lambda: (4, post, "loud", chat(100, 1, x=[[]] * 950_000)),
    "Bodies of 5 MiB, over its rate limit": lambda: (32, post, "limited", chat(padding=5 * MIB)),
    "9,000 open streams": lambda: (9000, post, "loud", chat(10**6, 0.2)),
    "1,000 callers in a loop": lambda: (1000, post, "loud", chat()),
    "The same, over gRPC": lambda: over_grpc(1000, "loud", small_call()),
    "A request that the engine fails": lambda: (8, post, "loud", chat(seed=500)),
    "Replies that ignore `max_tokens`": lambda: (
        8,
        post,
        "loud",
        chat(10**9, 20_000, max_tokens=16),
    ),
    "200 fast replies that it does not read": lambda: (
        200,
        post,
        "loud",
        chat(10**9, 2000),
        0,
        False,
    ),
}


async def main(name, seconds):
    callers, act, *arguments = LOADS[name]()

    async def repeat(delay_s):
        await asyncio.sleep(delay_s)
        while True:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                await act(*arguments)
            await asyncio.sleep(0.001)

    tasks = [asyncio.create_task(repeat(n / 2000)) for n in range(callers)]
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    for task in done:
        task.result()
    print(", ".join(f"{count:,} {answer}" for answer, count in answers.most_common()), flush=True)


if __name__ == "__main__":
    HTTP, GRPC = sys.argv[2:4]
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    uvloop.run(main(sys.argv[1], float(sys.argv[4])))
