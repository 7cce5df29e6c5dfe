"""A gRPC caller that speaks HTTP/2 itself, and so can do what a real client would not."""

import asyncio
import socket
import struct
from collections import defaultdict
from contextlib import asynccontextmanager

import ngh2

GENERATE = "/laneway.v1.InferenceService/Generate"


def framed(message, is_compressed=False):
    return struct.pack(">?I", is_compressed, len(message)) + message


def head(path=GENERATE, **more):
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
    fields["content-type"] = "application/grpc"
    fields |= {name.replace("_", "-"): value for name, value in more.items()}
    return [(name.encode(), value.encode()) for name, value in fields.items()]


class Http2Caller(asyncio.Protocol):
    def __init__(self, **options):
        self.http2 = ngh2.Connection(ngh2.Role.CLIENT, ngh2.Configuration(**options))
        #: By stream: the headers and trailers, the bytes, and the code with which it closed.
        self.fields, self.data, self.closed = defaultdict(dict), defaultdict(bytes), {}
        self.goaways, self.is_lost, self.is_slow = [], False, False

    def connection_made(self, transport):
        self.transport = transport
        self.http2.initiate_connection()
        self.flush()

    def connection_lost(self, _):
        self.is_lost = True

    def data_received(self, data):
        self.http2.receive_data(data)
        self.flush()
        if self.is_slow and not self.transport.is_closing():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(0.002, self.resume)

    def resume(self):
        if not self.transport.is_closing():
            self.transport.resume_reading()

    def call(self, data=b"", ends=True, **fields):
        stream = self.http2.send_request(head(**fields))
        self.http2.send_data(stream, data, end_stream=ends)
        self.flush()
        return stream

    def flush(self):
        if data := self.http2.data_to_send():
            self.transport.write(data)
        for event in self.http2.events():
            match event:
                case ngh2.ResponseReceived(stream, fields) | ngh2.TrailersReceived(stream, fields):
                    self.fields[stream] |= {k.decode(): v.decode() for k, v in fields}
                case ngh2.DataReceived(stream, data):
                    self.data[stream] += data
                case ngh2.StreamClosed(stream, code):
                    self.closed[stream] = code
                case ngh2.GoAwayReceived(last):
                    self.goaways.append(last)
                case ngh2.ConnectionClosed():
                    self.transport.close()


@asynccontextmanager
async def http2_caller(rig, **options):
    loop, caller = asyncio.get_running_loop(), Http2Caller(**options)
    (narrow := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
    narrow.connect(tuple(rig.gateway.addresses["grpc"]))
    await loop.create_connection(lambda: caller, sock=narrow)
    try:
        yield caller
    finally:
        caller.transport.abort()
