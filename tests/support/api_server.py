"""A scripted Kubernetes API server with one Service, `serving/vllm`, and its EndpointSlices."""

import asyncio
import json
import ssl

import trustme
from aiohttp import web

from tests.support.rig import free_port

TOKEN = "a-secret-token"
END = object()  # As an event: end the watch.


def endpoint(address, pod=None, **conditions):
    reference = {"targetRef": {"kind": "Pod", "name": pod, "uid": pod}} if pod else {}
    return {"addresses": [address], "conditions": conditions} | reference


def endpoint_slice(name, *endpoints, **ports):
    listed = [{"name": each, "port": port, "protocol": "TCP"} for each, port in ports.items()]
    return {"metadata": {"name": name}, "endpoints": endpoints or None, "ports": listed}


class FakeApiServer:
    def __init__(self, folder):
        self.folder, self.port, self.token = folder, free_port(), TOKEN
        self.slices, self.service_ports, self.version = {}, [], 1
        #: For `list`, `watch` or `get`, the status to answer with.
        self.refusals = {}
        #: Each call's verb and query.
        self.calls = []
        self.watches = []
        (authority := trustme.CA()).cert_pem.write_to_path(folder / "ca.crt")
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(self._tls)

    async def start(self):
        app = web.Application()
        slices = "/apis/discovery.k8s.io/v1/namespaces/serving/endpointslices"
        app.router.add_get(slices, self._slices)
        app.router.add_get("/api/v1/namespaces/serving/services/vllm", self._service)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self._tls).start()

    async def stop(self):
        await self._runner.cleanup()

    def write_kubeconfig(self, **user):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "ca.crt"}
        context = {"cluster": "c", "user": "u", "namespace": "serving"}
        config = {
            "current-context": "x",
            "contexts": [{"name": "x", "context": context}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": TOKEN}}],
        }
        (path := self.folder / "kubeconfig").write_text(json.dumps(config))
        return path

    def put(self, name, *endpoints, silently=False, **ports):
        kind = "MODIFIED" if name in self.slices else "ADDED"
        self.slices[name] = endpoint_slice(name, *endpoints, **ports)
        if not silently:
            self.send(kind, self.slices[name])

    def delete(self, name):
        self.send("DELETED", self.slices.pop(name))

    def send(self, kind, body=None):
        self.version += 1
        body = body or {}
        metadata = body.get("metadata", {}) | {"resourceVersion": str(self.version)}
        event = {"type": kind, "object": body | {"metadata": metadata}}
        self.send_raw(json.dumps(event).encode() + b"\n")

    def send_raw(self, data):
        for watch in self.watches:
            watch.put_nowait(data)

    def count(self, verb):
        return sum(each == verb for each, _ in self.calls)

    def _refusal(self, verb, request):
        self.calls.append((verb, dict(request.query)))
        is_known = request.headers.get("authorization") == f"Bearer {self.token}"
        status = self.refusals.get(verb) if is_known else 401
        return (
            web.json_response({"kind": "Status", "code": status}, status=status) if status else None
        )

    async def _service(self, request):
        refusal = self._refusal("get", request)
        return (
            web.json_response({"spec": {"ports": self.service_ports}})
            if refusal is None
            else refusal
        )

    async def _slices(self, request):
        verb = "watch" if "watch" in request.query else "list"
        if (refusal := self._refusal(verb, request)) is not None:
            return refusal
        is_ours = request.query["labelSelector"] == "kubernetes.io/service-name=vllm"
        if verb == "list":
            metadata, items = {"resourceVersion": str(self.version)}, [*self.slices.values()]
            return web.json_response({"metadata": metadata, "items": items if is_ours else []})
        self.watches.append(events := asyncio.Queue())
        try:
            await (reply := web.StreamResponse()).prepare(request)
            while (data := await events.get()) is not END:
                await reply.write(data if is_ours else b"")
        finally:
            self.watches.remove(events)
        return reply
