"""Measures the time from a Pod turning ready to its first reply through a gateway.

The API server and the EndpointSlice controller are real, and the engines are scripted. With the
programs of `make test-cluster` on the PATH, run:

    tests/kubernetes/with-pod-network python -m benchmarks.ready_pods
"""

import asyncio
import os
import ssl
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import yaml

from tests.support.backend import FakeBackend
from tests.support.cluster import running_cluster
from tests.support.process import serving, wait_for
from tests.support.rig import HI, until

PODS, GROUP = 48, 16
ENTRY = {"name": "pods", "adapter": "vllm", "url": "http://vllm.default:80", "pool": "kubernetes"}


async def measure(cluster, gateway):
    """Each Pod has a model of its own, so a reply can come from no other."""
    config = yaml.safe_load((cluster.folder / "kubeconfig").read_text())
    pods = f"{config['clusters'][0]['cluster']['server']}/api/v1/namespaces/default/pods"
    login = {"authorization": f"Bearer {config['users'][0]['user']['token']}"}
    trusted = ssl.create_default_context(cafile=cluster.folder / "ca.pem")
    address, times, engines = f"{os.environ['POD_IPV4']}1", [], []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=trusted)) as session:

        async def set_ready(name, ready):
            conditions = [{"type": "Ready", "status": str(ready)}]
            status = {"podIP": address, "podIPs": [{"ip": address}], "conditions": conditions}
            headers = login | {"content-type": "application/merge-patch+json"}
            url = f"{pods}/{name}/status"
            async with session.patch(url, json={"status": status}, headers=headers) as reply:
                reply.raise_for_status()

        async def is_served(model):
            url, body = f"http://{gateway}/v1/chat/completions", {"model": model, "messages": HI}
            async with session.post(url, json=body) as reply:
                await reply.read()
                return reply.ok

        for name in (f"pod-{number}" for number in range(PODS)):
            engines.append(engine := await FakeBackend([name]).start(host=address))
            ports = [{"name": "api", "containerPort": engine.port}]
            spec = {"nodeName": "n", "containers": [{"name": "c", "image": "i", "ports": ports}]}
            metadata = {"name": name, "labels": {"app": "vllm"}}
            await asyncio.to_thread(cluster.apply, "v1", "Pod", metadata, spec=spec)
            await set_ready(name, False)
            await asyncio.sleep(0.3)
            began_at = time.monotonic()
            await set_ready(name, True)
            await until(lambda name=name: is_served(name))
            times.append(time.monotonic() - began_at)
    for engine in engines:
        engine.stop()
    await until(lambda: len(asyncio.all_tasks()) == 1)
    return times


def main():
    with tempfile.TemporaryDirectory() as folder, running_cluster(Path(folder)) as cluster:
        cluster.apply("v1", "Node", {"name": "n"})
        spec = {"selector": {"app": "vllm"}, "ports": [{"port": 80, "targetPort": "api"}]}
        cluster.apply("v1", "Service", {"name": "vllm"}, spec=spec)
        wait_for(lambda: cluster.get("serviceaccounts")["items"])
        os.environ["KUBECONFIG"] = str(cluster.folder / "kubeconfig")
        with serving(cluster.folder, ENTRY, ready="readyz?backends=ignore") as (_, listen):
            times = asyncio.run(measure(cluster, listen["http"]))
    for first in range(0, PODS, GROUP):
        ms = [1e3 * each for each in times[first : first + GROUP]]
        figures = f"median {statistics.median(ms):.0f} ms, longest {max(ms):.0f} ms"
        print(f"pods {first + 1} to {first + GROUP}: {figures}")


if __name__ == "__main__":
    main()
