"""A backend's HTTP address: how to connect to it, with TLS and through a proxy."""

import asyncio
import base64
import contextlib
import errno
import os
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable, Mapping
from functools import cache
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, unquote, urlsplit

from laneway.adapter import (
    BackendError,
    Overloaded,
    SetupError,
    Unreachable,
    is_loopback,
    split_url,
)
from laneway_backends.wire.connection import ClosedUnanswered, Connection, Reader, ReadState
from laneway_backends.wire.credentials import Credentials
from laneway_backends.wire.failures import BadCredentials, http_failure
from laneway_backends.wire.pool import ConnectionPool

CONNECT_TIMEOUT_S = 5.0
MAX_BUFFERED_BYTES = 16 << 20

_ROUND_TRIP_S = 0.5


class BufferedReply(Reader):
    """A `Reader` that keeps the whole reply."""

    def __init__(self, max_bytes: int = MAX_BUFFERED_BYTES) -> None:
        self._max_bytes = max_bytes
        self.status = 0
        self.headers: dict[str, str] = {}
        self.content = bytearray()

    def head(self, status: int, headers: dict[str, str]) -> None:
        self.status, self.headers = status, headers

    def body(self, data: bytes) -> None:
        self.content += data
        if len(self.content) > self._max_bytes:
            raise BackendError(f"its reply is over {self._max_bytes >> 20} MiB")


class _HoldingRefusals(Reader):
    """Passes a reply on to another reader, unless its status may be about the credentials."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.held: BufferedReply | None = None

    def can_pause(self, pause: Callable[[bool], None]) -> None:
        self._reader.can_pause(pause)

    def head(self, status: int, headers: dict[str, str]) -> None:
        if status in (401, 403):
            self._reader = self.held = BufferedReply()
        self._reader.head(status, headers)

    def body(self, data: bytes) -> ReadState | None:
        return self._reader.body(data)


class Endpoint:
    def __init__(
        self,
        url: str,
        headers: dict[str, str],
        context: ssl.SSLContext | None = None,
        address: str = "",
        credentials: Credentials | None = None,
    ) -> None:
        """Prepares calls to `url`. With an `address` it dials that, under the URL's host name."""
        self.url = url
        self._url = parts = urlsplit(url)
        self._tls = (context or _tls_context()) if parts.scheme == "https" else None
        self._host = parts.hostname or ""
        self._port = parts.port or (443 if self._tls else 80)
        self._address = address or self._host
        self._proxy = None if address else _proxy_for(parts)
        self._origin, self._query = "", f"?{parts.query}" if parts.query else ""
        self._credentials = credentials
        if credentials:
            headers = {name: value for name, value in headers.items() if name != "authorization"}
        self._signed_headers = {"host": parts.netloc} | headers
        headers = {
            "host": parts.netloc,
            "user-agent": "laneway",
            "accept-encoding": "identity",
        } | headers
        if self._proxy and not self._tls:
            self._origin = f"http://{parts.netloc}"
            headers |= _proxy_credentials(self._proxy)
        self._headers = _header_lines(headers)
        self._pool = ConnectionPool(self._connect, warm=bool(self._tls))

    @property
    def plain_host(self) -> str:
        """The host that it dials, unless its operator has it reached only by TLS or a proxy."""
        is_guarded = self._proxy or (self._tls and not is_loopback(self._address))
        return "" if is_guarded else self._address

    async def get(self, path: str) -> BufferedReply:
        reply = BufferedReply()
        head = f"GET {self._origin}{path}{self._query} HTTP/1.1\r\n{self._headers}"
        if self._credentials:
            await self._send_signed(self._credentials, path, head, b"", reply)
        else:
            await self._send([f"{head}\r\n".encode()], reply, urgent=False)
        return reply

    async def post(
        self,
        path: str,
        body: bytes,
        reader: Reader,
        headers: dict[str, str] | None = None,
        media_type: str = "application/json",
    ) -> None:
        own = _header_lines(headers) if headers else ""
        head = (
            f"POST {self._origin}{path}{self._query} HTTP/1.1\r\n{self._headers}{own}"
            f"content-type: {media_type}\r\ncontent-length: {len(body)}\r\n"
        )
        if self._credentials:
            await self._send_signed(self._credentials, path, head, body, reader)
        else:
            await self._send([f"{head}\r\n".encode(), body], reader, urgent=True)

    def close(self) -> None:
        self._pool.close()

    async def _send_signed(
        self, credentials: Credentials, path: str, head: str, body: bytes, reader: Reader
    ) -> None:
        """Signs a call as its last step. If the server refuses that, it renews and calls again."""
        method, url = head.partition(" ")[0], f"{self._url.scheme}://{self._url.netloc}{path}"
        for is_second_try in (False, True):
            grant = await credentials.grant()
            signature = _header_lines(grant.sign(method, url, self._signed_headers, body))
            request, holding = [f"{head}{signature}\r\n".encode(), body], _HoldingRefusals(reader)
            await self._send(request, holding, urgent=bool(body))
            if not (held := holding.held):
                return
            error = http_failure(held.status, held.headers, content := bytes(held.content))
            if not isinstance(error, BadCredentials):
                reader.head(held.status, held.headers)
                reader.body(content)
                return
            cause = f"it refused the {credentials.vendor} credentials (status {held.status})"
            if is_second_try:
                credentials.pause()
            if not credentials.replace(grant):
                break
        raise BadCredentials(f"{cause}; {credentials.advice}")

    async def _send(self, request: list[bytes], reader: Reader, urgent: bool) -> None:
        if connection := self._pool.take(urgent):
            sent_at = time.monotonic()
            try:
                await connection.exchange(request, reader)
                return
            except ClosedUnanswered:
                # At once: the server closed an idle connection just as the request left.
                # Later: it may have begun the work, so a retry is the dispatcher's decision.
                if time.monotonic() - sent_at > _ROUND_TRIP_S:
                    raise
        await (await self._connect()).exchange(request, reader)

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                connection = await self._open()
        except TimeoutError:
            raise Unreachable(f"no connection in {CONNECT_TIMEOUT_S:g} s") from None
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # The backend is not to blame.
                raise Overloaded("the gateway has run out of file descriptors") from None
            through = " through the proxy" if self._proxy else ""
            raise Unreachable(f"cannot connect{through}: {_explain(error)}") from None
        if connection.closed:
            raise Unreachable("it closed the connection at once")
        return connection

    async def _open(self) -> Connection:
        loop, connection = asyncio.get_running_loop(), Connection(self._pool.keep)
        if not self._proxy:
            name = self._host if self._tls else None
            await loop.create_connection(
                lambda: connection, self._address, self._port, ssl=self._tls, server_hostname=name
            )
            return connection
        address = (self._proxy.hostname or "", self._proxy.port or 80)
        if not self._tls:
            await loop.create_connection(lambda: connection, *address)
            return connection
        reader, writer = await asyncio.open_connection(*address)
        try:
            await self._tunnel(reader, writer, self._proxy)
            tunnel = writer.get_extra_info("socket").dup()
        finally:
            writer.transport.abort()
        await loop.create_connection(
            lambda: connection, sock=tunnel, ssl=self._tls, server_hostname=self._host
        )
        return connection

    async def _tunnel(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proxy: SplitResult
    ) -> None:
        target = self._url.netloc if self._url.port else f"{self._url.netloc}:443"
        headers = _header_lines({"host": target} | _proxy_credentials(proxy))
        writer.write(f"CONNECT {target} HTTP/1.1\r\n{headers}\r\n".encode())
        try:
            status = (await reader.readuntil(b"\r\n\r\n"))[9:12].decode("latin-1")
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            raise Unreachable("the proxy's reply is not HTTP") from None
        if not status.startswith("2"):
            raise Unreachable(f"the proxy refused a tunnel with status {status}")


def _bypasses_proxy(url: SplitResult) -> bool:
    """Follows `no_proxy`, also where it names a network, which urllib does not."""
    for entry in urllib.request.getproxies_environment().get("no", "").split(","):
        with contextlib.suppress(ValueError):
            if ip_address(url.hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return bool(urllib.request.proxy_bypass(url.netloc))


def _proxy_for(url: SplitResult) -> SplitResult | None:
    """Picks a proxy from `https_proxy`, `http_proxy` and `no_proxy`, but never for loopback."""
    proxy = urllib.request.getproxies_environment().get(url.scheme)
    if not proxy or is_loopback(url.hostname or "") or _bypasses_proxy(url):
        return None
    try:
        parts = split_url(proxy)
    except ValueError as error:
        raise SetupError(f"{url.scheme}_proxy: {error}") from None
    if parts.scheme != "http":
        raise SetupError(f"{url.scheme}_proxy must be an http:// address, not {parts.scheme}://")
    return parts


def _proxy_credentials(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    pair = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
    return {"proxy-authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}


def _header_lines(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items())


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def _explain(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'verify_message', None) or error.reason})"
    if isinstance(error, socket.gaierror):
        return "its host name does not resolve"
    return (
        os.strerror(error.errno).lower() if error.errno else "the connection was refused or reset"
    )
