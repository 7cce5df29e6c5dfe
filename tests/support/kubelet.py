"""Stands in for a kubelet: runs a Pod's gateway as a process, from what the API server holds."""

import base64
import contextlib
import re
import ssl
import tempfile
import urllib.request
from pathlib import Path

from tests.support.process import LANEWAY, started, wait_for
from tests.support.rig import free_port

WORKDIR = "/var/lib/laneway"  # The image's.


class Container:
    """Only mount paths and listen addresses differ from the Pod's. Claims outlive it, in `node`."""

    def __init__(self, namespace, pod, node, authority=None):
        self._namespace, self._node, self._pod = namespace, node, pod["spec"]
        (self._spec,) = self._pod["containers"]
        self._root = Path(tempfile.mkdtemp(dir=node))
        self._tls = ssl.create_default_context(cafile=authority)
        self._mounts = {each["name"]: each["mountPath"] for each in self._spec["volumeMounts"]}
        ports = {each["name"]: each["containerPort"] for each in self._spec["ports"]}
        self._local = {port: f"127.0.0.1:{free_port()}" for port in ports.values()}
        self.addresses = {name: self._local[port] for name, port in ports.items()}

    @contextlib.contextmanager
    def running(self):
        """Yields once its probes pass. It must then stop cleanly within the Pod's grace period."""
        self.sync_volumes()
        command = LANEWAY, *map(self._mapped, self._spec["args"])
        options = {"env": self._environment(), "cwd": self._mapped(WORKDIR)}
        with started(*command, **options) as self.process:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                wait_for(lambda name=probe: self.process.poll() is not None or self.probe(name), 90)
            assert self.process.poll() is None
            yield self
            self.process.terminate()
            assert self.process.wait(self._pod["terminationGracePeriodSeconds"]) == 0

    def probe(self, name):
        get, timeout_s = self._spec[name]["httpGet"], self._spec[name]["timeoutSeconds"]
        url = f"{get['scheme'].lower()}://{self.addresses[get['port']]}{get['path']}"
        try:
            with urllib.request.urlopen(url, timeout=timeout_s, context=self._tls):
                return True
        except OSError:
            return False

    def sync_volumes(self):
        for volume in self._pod["volumes"]:
            folder = Path(self._mapped(self._mounts[volume["name"]]))
            if claim := volume.get("persistentVolumeClaim"):
                uid = self._namespace.get("pvc", claim["claimName"])["metadata"]["uid"]
                (self._node / uid).mkdir(exist_ok=True)
                if not folder.exists():
                    folder.parent.mkdir(parents=True, exist_ok=True)
                    folder.symlink_to(self._node / uid)
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in self._files(volume).items():
                (folder / name).write_text(text)

    def _files(self, volume):
        if source := volume.get("configMap"):
            data = self._namespace.get("configmap", source["name"])["data"]
            return {name: self._mapped(text) for name, text in data.items()}
        if source := volume.get("secret"):
            data = self._secret(source["secretName"])
            return {item["path"]: data[item["key"]] for item in source.get("items", ())} or data
        return {}

    def _secret(self, name):
        data = self._namespace.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _environment(self):
        # PYTHONPATH makes it this checkout's gateway.
        source = f"{Path('router').resolve()}:{Path('backends').resolve()}"
        env = {"HOME": self._mapped(WORKDIR), "TMPDIR": self._mapped("/tmp"), "PYTHONPATH": source}
        for each in self._spec.get("envFrom", ()):
            env |= self._secret(each["secretRef"]["name"])
        return env | {each["name"]: each["value"] for each in self._spec.get("env", ())}

    def _mapped(self, text):
        mounts = "|".join(map(re.escape, self._mounts.values()))
        text = re.sub(rf"(?<!\S)({mounts})(?![\w-])", rf"{self._root}\1", text)
        return re.sub(r"(?:0\.0\.0\.0|\[::\]):(\d+)", lambda at: self._local[int(at[1])], text)
