"""A real gateway on loopback, with a client for each of its servers."""

import asyncio
import contextlib
import json
import socket
import threading
from dataclasses import dataclass, field

import openai
from prometheus_client.parser import text_string_to_metric_families

from laneway.client import AsyncClient, GenerateRequest, LanewayError

HI = [{"role": "user", "content": "hi"}]
ANY_PORTS = dict.fromkeys(("grpc", "http", "admin"), "127.0.0.1:0")
PORTS_PER_BLOCK = 100


def _own_ports():
    """Yields ports that no other test process on this machine is given while this one lives.

    A process claims a block of TCP ports by holding the UDP port that has the block's first number.
    All are below the ports that the kernel hands out.
    """
    with contextlib.ExitStack() as claims:
        for first in range(11_000, 32_000, PORTS_PER_BLOCK):
            claim = claims.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            try:
                claim.bind(("127.0.0.1", first))
            except OSError:
                claim.close()
            else:
                yield from range(first, first + PORTS_PER_BLOCK)


_ports = _own_ports()
_taking_port = threading.Lock()


def free_port():
    """Returns a port that is never given again, since its server may take a while to bind it."""
    with _taking_port:
        for port in _ports:
            with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
                return port
    raise OSError("every port for tests is taken")


async def until(condition, timeout_s=10):
    """Waits for a condition, which may be a coroutine function."""
    async with asyncio.timeout(timeout_s):
        while True:
            met = condition()
            if await met if asyncio.iscoroutine(met) else met:
                return
            await asyncio.sleep(0.01)


def total(exposition, name, **labels):
    """The sum of a metric's samples that have these labels. Write `class` as `class_`."""
    wanted = {key.rstrip("_"): value for key, value in labels.items()}.items()
    return sum(
        sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name == f"laneway_{name}" and wanted <= sample.labels.items()
    )


@dataclass
class Result:
    """What either server gave. `error` is the gateway's word for the cause."""

    text: str = ""
    backend: str = ""
    latency_class: str = ""
    error: str = ""
    message: str = ""
    retry_after_s: float | None = None
    pieces: list = field(default_factory=list)


class Rig:
    def __init__(self, gateway, session, configure=None, addresses=None):
        addresses = addresses or gateway.addresses
        self._configure = configure
        self.gateway = gateway
        self.session = session
        self.address = str(addresses["grpc"])
        self.url = f"http://{addresses['http']}"
        self.admin = f"http://{addresses['admin']}"
        self.grpc = AsyncClient(self.address)
        self.openai = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="-", max_retries=0)

    @classmethod
    def at(cls, addresses, session):
        """For a gateway in another process."""
        return cls(None, session, addresses=addresses)

    async def close(self):
        await self.grpc.close()
        await self.openai.close()

    async def reload(self, *backends, **keys):
        await self.gateway.reload(self._configure(*backends, **keys))
        await self.gateway.probed()

    def post(self, path="/v1/chat/completions", headers=None, **fields):
        body = {"model": "m", "messages": HI} | fields
        return self.session.post(self.url + path, json=body, headers=headers)

    async def scrape(self):
        async with self.session.get(f"{self.admin}/metrics") as reply:
            return await reply.text()

    async def metric(self, name, **labels):
        return total(await self.scrape(), name, **labels)

    async def until_metric(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await until(reached)

    async def until_idle(self):
        await self.until_metric("inflight_requests", 0)
        await self.until_metric("queued_requests", 0)

    async def ask(self, protocol, stream=True, key="", result=None, **fields):
        """One call through the `grpc` or the `http` server. `result` fills as the reply comes."""
        result = result or Result()
        fields = {"model": "m", "messages": HI} | fields
        await (self._by_grpc if protocol == "grpc" else self._by_http)(result, stream, key, fields)
        result.text = "".join(result.pieces)
        return result

    async def _by_grpc(self, result, stream, key, fields):
        request = GenerateRequest(**fields)
        client = AsyncClient(self.address, api_key=key) if key else self.grpc
        try:
            if stream:
                async for response in client.generate(request):
                    result.backend = response.route.backend or result.backend
                    result.latency_class = response.route.latency_class or result.latency_class
                    result.pieces.append(response.delta.text)
            else:
                reply = await client.generate_unary(request)
                result.backend, result.latency_class = (
                    reply.route.backend,
                    reply.route.latency_class,
                )
                result.pieces.append(reply.choices[0].text)
        except LanewayError as error:
            result.error, result.message = error.reason.lower() or error.code.name, error.message
            result.retry_after_s = error.retry_after_s
        finally:
            if key:
                await client.close()

    async def _by_http(self, result, stream, key, fields):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        async with self.post(headers=headers, stream=stream, **fields) as reply:
            result.backend = reply.headers.get("x-laneway-backend", "")
            result.latency_class = reply.headers.get("x-laneway-class", "")
            if "retry-after" in reply.headers:
                result.retry_after_s = float(reply.headers["retry-after"])
            if reply.content_type == "application/json":
                _note(result, await reply.json())
                return
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    _note(result, json.loads(line[6:]))


def _note(result, body):
    if "error" in body:
        result.error, result.message = body["error"].get("code"), body["error"]["message"]
    for choice in body.get("choices", ()):
        result.pieces.append(
            (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        )
