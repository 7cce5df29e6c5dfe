"""Real Envoy, with the shipped configuration moved to free ports."""

import contextlib
import json
import os
import re
from pathlib import Path

from tests.support.process import get, started, wait_for
from tests.support.rig import free_port

PROGRAM = os.environ.get("ENVOY", ".venv-envoy/bin/envoy")
CONFIG = Path("deploy/envoy.yaml")
ADMIN = "admin: {address: {socket_address: {address: 127.0.0.1, port_value: 9901}}}\n"
PORTS = "grpc", "http", "admin"
OWN_PORTS = 50051, 8080, 9901
REPLICA_PORTS = (50052, 8081, 9465), (50053, 8082, 9466)


class Envoy:
    def __init__(self):
        self._ports = {}
        self.listen = self._move(OWN_PORTS)
        #: Where it expects each replica to listen.
        self.upstreams = [self._move(ports) for ports in REPLICA_PORTS]

    def _move(self, ports):
        self._ports |= {port: free_port() for port in ports}
        return {
            protocol: f"127.0.0.1:{self._ports[port]}"
            for protocol, port in zip(PORTS, ports, strict=True)
        }

    @contextlib.contextmanager
    def running(self, folder):
        def moved(match):
            return str(self._ports[int(match[0])])

        path = folder / CONFIG.name
        path.write_text(re.sub(r"(?<=port_value: )\d+", moved, ADMIN + CONFIG.read_text()))
        flags = "--disable-hot-restart", "--concurrency", 2, "--log-level", "error"
        with started(PROGRAM, "--config-path", path, *flags):
            wait_for(lambda: get(f"http://{self.listen['admin']}/ready"))
            yield self

    def is_healthy(self, upstream):
        """Whether both of a replica's servers pass their health checks."""
        status = json.loads(get(f"http://{self.listen['admin']}/clusters?format=json"))
        healthy = {
            "{address}:{port_value}".format(**host["address"]["socket_address"])
            for cluster in status["cluster_statuses"]
            for host in cluster["host_statuses"]
            if not host["health_status"].get("failed_active_health_check")
        }
        return {upstream["grpc"], upstream["http"]} <= healthy
