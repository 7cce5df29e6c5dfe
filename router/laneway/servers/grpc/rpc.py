"""A gRPC call that has been let in, as a service's method sees it."""

from typing import Any

from google.protobuf.message import Message
from msgspec import Struct

from laneway.core.request import BODY_COPIES, MAX_REQUEST_BYTES
from laneway.servers.grpc.parsing import UNWEIGHED_BYTES, decompress, parse
from laneway.servers.grpc.stream import Stream
from laneway.serving.permits import Permit


class Rpc(Struct):
    stream: Stream
    request_id: str
    permit: Permit
    #: The type of its requests, and the largest that one may be.
    kind: type[Message]
    max_bytes: int = MAX_REQUEST_BYTES
    #: The time that its caller has given it.
    timeout_s: float | None = None

    @property
    def peer(self) -> str:
        host, port, *_ = self.stream.connection.transport.get_extra_info("peername") or ("", 0)
        return f"ipv6:[{host}]:{port}" if ":" in host else f"ipv4:{host}:{port}"

    async def read(self) -> Any:
        """Receives and parses the next message. Returns None if there are no more."""
        if not (found := await self.stream.read(self.max_bytes, self._make_room)):
            return None
        is_compressed, data = found
        if is_compressed:
            encoding = self.stream.metadata.get("grpc-encoding", "")
            data = await decompress(data, encoding, self.max_bytes, self.permit)
        return await parse(data, self.kind, self.permit)

    async def write(self, response: Message) -> None:
        """Sends a message, whose memory counts until it is taken, or raises `SlowReader`."""
        self.permit.hold("unread output", 2 * response.ByteSize(), must=True)
        self.stream.send(response.SerializeToString())
        await self.stream.drained()

    def _make_room(self, size_bytes: int) -> None:
        if size_bytes > UNWEIGHED_BYTES:
            self.permit.parsing_wait_s()  # It raises if the message would wait too long.
            self.permit.hold("body", BODY_COPIES * size_bytes)
