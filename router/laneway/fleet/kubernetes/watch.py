"""Lists a Service's EndpointSlices, then watches them, and lists again after any failure."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import httpx2
import msgspec
from msgspec import Raw, Struct

from laneway.core.errors import SetupError
from laneway.core.pools import Service
from laneway.fleet.kubernetes.api import Api, ApiError
from laneway.fleet.kubernetes.slices import Metadata, Port, Slice, ready_members
from laneway.fleet.source import Source

#: The API server is asked to end each watch after `WATCH_S`. One that is silent for `SILENCE_S`
#: has therefore lost its connection.
WATCH_S, SILENCE_S = 20, 25.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 1.0
#: After a refusal, which asking again at once would not change.
REFUSED_PAUSE_S = 5.0
#: For a list, and for one event.
MAX_REPLY_BYTES = 32 << 20

_EXPIRED, _REFUSALS = 410, (401, 403, 429)

T = TypeVar("T")


class _List(Struct):
    metadata: Metadata
    items: list[Slice] | None = None


class _Event(Struct):
    type: str
    object: Raw


class _Status(Struct):
    code: int = 500


class _ServiceSpec(Struct):
    ports: list[Port] = []


class _Service(Struct):
    spec: _ServiceSpec


class ServiceWatch(Source):
    def __init__(self, service: Service, on_change: Callable[[], None]) -> None:
        """Raises if there are no credentials that could be tried."""
        self._api, self._service = Api(), service
        self._namespace = service.namespace or self._api.namespace
        super().__init__(f"the Service {self._namespace}/{service.name}", on_change)
        self._path = f"/apis/discovery.k8s.io/v1/namespaces/{self._namespace}/endpointslices"
        self._selector = {"labelSelector": f"kubernetes.io/service-name={service.name}"}
        self._slices: dict[str, Slice] = {}
        self._version = ""
        #: The name of the port in use, and the ports of the slices for which it was chosen.
        self._port_name = ""
        self._chosen_among: set[tuple[str, int]] | None = None

    def why_empty(self) -> str:
        if self.fault or not self.tried.is_set():
            return self.fault or "Kubernetes' API server has not answered yet"
        if self._slices:
            return f"{self.name} has no ready pod"
        return f"{self.name} does not exist, or has no EndpointSlices"

    async def run(self) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            began_at, status = time.monotonic(), 0
            try:
                if self.fault:  # The credentials or the CA may have been replaced.
                    self._api = await asyncio.to_thread(Api)
                async with self._api.connect() as client:
                    await self._list(client)
                    while True:
                        await self._watch(client)
                        await asyncio.sleep(FIRST_PAUSE_S)
            except ApiError as error:
                if (status := error.status) != _EXPIRED:
                    self._set_fault(str(error))
            except SetupError as error:
                self._set_fault(str(error))
            was_brief = time.monotonic() - began_at < LONGEST_PAUSE_S
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S) if was_brief else FIRST_PAUSE_S
            longest_s = REFUSED_PAUSE_S if status in _REFUSALS else pause_s
            await asyncio.sleep(longest_s * random.uniform(0.5, 1))

    async def _list(self, client: httpx2.AsyncClient) -> None:
        """Replaces all that is known, since pods may have gone while nothing was watching."""
        permission = self._permission("list")
        async with self._api.get(client, self._path, self._selector, permission) as body:
            listed = _decode(await _whole(body), _List)
        self._slices = {each.metadata.name: each for each in listed.items or ()}
        self._version, self._chosen_among = listed.metadata.resource_version, None
        await self._publish(client)

    async def _watch(self, client: httpx2.AsyncClient) -> None:
        """Follows one watch to its end. `_version` then says where the next one begins."""
        query: dict[str, str | int] = {
            **self._selector,
            "watch": "true",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": WATCH_S,
        }
        permission = self._permission("watch")
        async with self._api.get(client, self._path, query, permission, SILENCE_S) as body:
            self._set_fault("")
            unfinished = b""
            async for chunk in body:
                *lines, unfinished = (unfinished + chunk).split(b"\n")
                _check_size(unfinished)
                if any([self._apply(_decode(line, _Event)) for line in lines if line]):  # noqa: C419
                    await self._publish(client)

    def _apply(self, event: _Event) -> bool:
        """Returns whether the event changed a slice."""
        if event.type == "ERROR":
            raise self._api.refusal(_decode(event.object, _Status).code, self._permission("watch"))
        changed = _decode(event.object, Slice)
        self._version = changed.metadata.resource_version
        if event.type == "DELETED":
            self._slices.pop(changed.metadata.name, None)
        elif event.type != "BOOKMARK":
            self._slices[changed.metadata.name] = changed
        return event.type != "BOOKMARK"

    async def _publish(self, client: httpx2.AsyncClient) -> None:
        slices = self._slices.values()
        ports = {port for each in slices for port in each.tcp_ports().items()}
        if ports != self._chosen_among:
            self._port_name, self._chosen_among = await self._choose_port(client, ports), ports
        self._set_members(ready_members(slices, self._port_name, self._service.port))

    async def _choose_port(self, client: httpx2.AsyncClient, ports: set[tuple[str, int]]) -> str:
        """Returns the name of the port that the pool's URL means.

        Slices have the pods' ports, and not the Service's, so among several only the Service can
        tell. Failing that, the URL may give the pods' own port, as for a headless Service.
        """
        name, _, wanted = self._service
        if len(names := {port_name for port_name, _ in ports}) <= 1:
            return next(iter(names), "")
        path = f"/api/v1/namespaces/{self._namespace}/services/{name}"
        permission = f"get services/{name} in the namespace {self._namespace}"
        failure, matching = ApiError(f"{self.name} has no TCP port {wanted}"), []
        try:
            async with self._api.get(client, path, {}, permission) as body:
                declared = _decode(await _whole(body), _Service).spec.ports
            matching = [each.name or "" for each in declared if each.port == wanted and each.is_tcp]
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            failure = error
        if matching := matching or sorted(each for each, port in ports if port == wanted):
            return matching[0]
        raise failure

    def _permission(self, verb: str) -> str:
        return f"{verb} endpointslices.discovery.k8s.io in the namespace {self._namespace}"


async def _whole(body: AsyncIterator[bytes]) -> bytearray:
    whole = bytearray()
    async for chunk in body:
        whole += chunk
        _check_size(whole)
    return whole


def _check_size(data: bytes | bytearray) -> None:
    if len(data) > MAX_REPLY_BYTES:
        raise ApiError(f"a reply from Kubernetes is over {MAX_REPLY_BYTES >> 20} MiB")


def _decode(data: bytes | bytearray | Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except ValueError:
        raise ApiError("a reply from Kubernetes' API server is malformed") from None
