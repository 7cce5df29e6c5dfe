"""`pool: kubernetes` on the real API server and EndpointSlice controller, with the chart's Role.

The tests play the kubelet: they give each Pod its address and readiness. Run them under
`with-pod-network`, as `make test-cluster` does.
"""

import asyncio
import itertools
import json
import os
import shutil

import pytest
import yaml

from laneway.cli.check import run_check
from laneway.fleet.kubernetes.api import Api
from laneway.fleet.kubernetes.watch import ServiceWatch
from tests.support.backend import delta, ending
from tests.support.chart import CHART, least
from tests.support.cluster import Namespace, running_cluster
from tests.support.process import wait_for, write_config
from tests.support.rig import until

IPV4, IPV6 = os.environ.get("POD_IPV4"), os.environ.get("POD_IPV6")
pytestmark = [
    pytest.mark.cluster,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not IPV4, reason="run it under tests/kubernetes/with-pod-network"),
]
_numbers = itertools.count()


class Engines:
    """A Service whose port 8000 leads to each Pod's port named `api`, which differs among them."""

    def __init__(self, namespace, fake):
        self.namespace, self._fake, self.servers = namespace, fake, {}
        url = f"http://vllm.{namespace.name}:8000"
        self.entry = {"name": "pods", "adapter": "vllm", "url": url, "pool": "kubernetes"}

    def create(self, *families):
        ports = [
            {"name": "metrics", "port": 9090, "targetPort": 8000},
            {"name": "http", "port": 8000, "targetPort": "api"},
        ]
        policy = "RequireDualStack" if len(families) > 1 else "SingleStack"
        spec = {"selector": {"app": "vllm"}, "ports": ports}
        spec |= {"ipFamilies": families, "ipFamilyPolicy": policy}
        self.namespace.apply("v1", "Service", {"name": "vllm"}, spec=spec)

    async def add(self, number, ready=True, host=IPV4):
        """Starts a Pod that has both kinds of address, and returns its name as a backend."""
        server = self.servers[number] = await self._fake(host=f"{host}{number}")
        ports = [{"name": "api", "containerPort": server.port}]
        spec = {"nodeName": "node", "containers": [{"name": "c", "image": "none", "ports": ports}]}
        metadata = {"name": f"pod-{number}", "labels": {"app": "vllm"}}
        await asyncio.to_thread(self.namespace.apply, "v1", "Pod", metadata, spec=spec)
        await self.set_ready(number, ready)
        address = f"[{host}{number}]" if host == IPV6 else f"{host}{number}"
        return f"pods@{address}:{server.port}"

    async def set_ready(self, number, ready):
        status = {
            "phase": "Running",
            "podIP": f"{IPV4}{number}",
            "podIPs": [{"ip": f"{prefix}{number}"} for prefix in (IPV4, IPV6)],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        patch = f"--patch={json.dumps({'status': status})}"
        await self.kubectl("patch", f"pod/pod-{number}", "--subresource=status", patch)

    async def kubectl(self, *arguments):
        return await asyncio.to_thread(self.namespace.kubectl, *arguments)

    async def slices(self):
        return await self.kubectl("get", "endpointslices", "--output=json")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as default:
        default.apply("v1", "Node", {"name": "node"})
        yield default


def new_namespace(cluster):
    namespace = Namespace(cluster.folder, f"test-{next(_numbers)}")
    namespace.apply("v1", "Namespace", {"name": namespace.name})
    wait_for(lambda: namespace.get("serviceaccounts")["items"])
    return namespace


@pytest.fixture
def engines(cluster, fake, tmp_path, monkeypatch):
    """Installs the chart in another namespace, and gives this process its Pod's credentials."""
    engines, own = Engines(new_namespace(cluster), fake), new_namespace(cluster)
    own.helm("install", "laneway", CHART, "--values=-", given=least({"backends": [engines.entry]}))
    spec = own.new_pods("laneway")[0]["spec"]
    assert any("projected" in volume for volume in spec["volumes"])
    (tmp_path / "token").write_text(own.kubectl("create", "token", spec["serviceAccountName"]))
    (tmp_path / "namespace").write_text(own.name)
    shutil.copy(cluster.folder / "ca.pem", tmp_path / "ca.crt")
    (server,) = yaml.safe_load((cluster.folder / "kubeconfig").read_text())["clusters"]
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", server["cluster"]["server"].rpartition(":")[2])
    monkeypatch.setattr("laneway.fleet.kubernetes.api.SERVICE_ACCOUNT", tmp_path)
    return engines


async def until_members(rig, *names):
    await until(lambda: [each.name for each in rig.gateway.fleet if each.up] == [*names], 90)


async def test_a_ready_pod_serves_and_a_terminating_one_drains(engines, serve):
    engines.create("IPv4", "IPv6")
    first, second = await engines.add(1), await engines.add(2, ready=False)
    rig = await serve(engines.entry)
    await until_members(rig, first)
    go = asyncio.Event()
    engines.servers[1].answer([delta(content="a"), go, delta(content="b"), *ending()])
    stream = asyncio.create_task(rig.ask("grpc"))
    await until(lambda: engines.servers[1].seen)
    await engines.set_ready(2, True)
    await until_members(rig, first, second)
    assert len([*rig.gateway.fleet]) == 2
    await engines.kubectl("delete", "pod/pod-1", "--wait=false")
    await until_members(rig, second)
    assert '"terminating": true' in await engines.slices()
    assert (await rig.ask("http")).backend == second
    go.set()
    assert (await stream).text == "ab"
    await engines.set_ready(2, False)
    await until_members(rig)


async def test_a_pod_is_reached_over_ipv6_with_a_kubeconfig(engines, serve, cluster, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster.folder / "kubeconfig"))
    engines.create("IPv6")
    rig = await serve(engines.entry)
    await until_members(rig, name := await engines.add(1, host=IPV6))
    assert (await rig.ask("http")).backend == name


async def test_a_check_names_what_the_role_lacks(engines, tmp_path, capsys):
    engines.create("IPv4")
    await engines.add(1)

    async def says(entry, words):
        await asyncio.to_thread(run_check, write_config(tmp_path, entry)[0], False, True)
        return words in "".join(capsys.readouterr())

    await until(lambda: says(engines.entry, "answers its health check"))
    lacking = (
        "lacks the permission to list endpointslices.discovery.k8s.io in the namespace default"
    )
    assert await says(engines.entry | {"url": "http://vllm.default:8000"}, lacking)
    (tmp_path / "token").write_text("wrong")
    assert await says(engines.entry, "rejects the credentials of the pod's service account")


async def test_a_watch_that_has_expired_is_followed_by_a_list(engines, serve, cluster, monkeypatch):
    """A restarted API server has no history, so it answers 410 to a watch from before."""
    may_watch, is_held, statuses = asyncio.Event(), asyncio.Event(), []
    watch, refusal = ServiceWatch._watch, Api.refusal

    async def held_watch(self, client):
        if not may_watch.is_set():
            is_held.set()
        await may_watch.wait()
        await watch(self, client)

    def noted_refusal(self, status, permission):
        statuses.append(status)
        return refusal(self, status, permission)

    async def first_has_gone():
        return "pod-1" not in (slices := await engines.slices()) and "pod-2" in slices

    monkeypatch.setattr("laneway.fleet.kubernetes.watch.WATCH_S", 1)
    monkeypatch.setattr(ServiceWatch, "_watch", held_watch)
    monkeypatch.setattr(Api, "refusal", noted_refusal)
    may_watch.set()
    engines.create("IPv4")
    rig = await serve(engines.entry)
    await until_members(rig, first := await engines.add(1))
    may_watch.clear()
    await is_held.wait()  # The server has ended a watch, and the next has not begun.
    second = await engines.add(2)
    await engines.kubectl("delete", "pod/pod-1", "--force", "--grace-period=0")
    await until(first_has_gone, 60)
    cluster.api_server.stop()
    await asyncio.to_thread(cluster.api_server.start)
    await until_members(rig, first)
    may_watch.set()
    await until_members(rig, second)
    assert statuses == [410]


async def test_the_last_known_pods_stay_while_the_api_server_is_away(
    engines, serve, cluster, caplog
):
    engines.create("IPv4")
    rig = await serve(engines.entry)
    await until_members(rig, first := await engines.add(1))
    cluster.api_server.stop()
    try:
        await until(lambda: "cannot be found" in caplog.text)
        assert (await rig.ask("http")).backend == first
    finally:
        await asyncio.to_thread(cluster.api_server.start)
    await until_members(rig, first, await engines.add(2))
    assert engines.servers[1].canaries == 1  # It never left, or it would have been warmed again.
