"""Kubernetes' control plane, of a test's own and on loopback. Its Pods are made but never run."""

import contextlib
import json
import os
import secrets
from functools import partial

import trustme

from tests.support.process import run, started, wait_for
from tests.support.rig import free_port


class Namespace:
    """Runs kubectl and Helm in one namespace, with none of the user's own settings."""

    def __init__(self, folder, name):
        self.folder, self.name = folder, name
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(folder / "kubeconfig"),
        }

    def attempt(self, program, *arguments, given=None):
        options = {"program": program, "env": self._env, "input": json.dumps(given)}
        return run("--namespace", self.name, *arguments, **options)

    def kubectl(self, *arguments, given=None):
        result = self.attempt("kubectl", *arguments, given=given)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def helm(self, *arguments, given=None):
        result = self.attempt("helm", *arguments, given=given)
        assert result.returncode == 0, result.stderr
        assert "PodSecurity" not in result.stderr, result.stderr
        return result.stdout

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def apply(self, version, kind, metadata, **fields):
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata} | fields
        self.kubectl("apply", "--filename=-", given=manifest)

    def new_pods(self, name):
        """Waits until a Deployment's latest template has been admitted, and returns its Pods."""

        def pods():
            deployment = self.get("deployment", name)
            if (
                deployment["status"].get("observedGeneration")
                != deployment["metadata"]["generation"]
            ):
                return None
            made = self.get("replicasets,pods")["items"]
            latest = {
                each["metadata"]["uid"] for each in made if _revision(each) == _revision(deployment)
            }
            return [
                each for each in made if each["metadata"]["ownerReferences"][0]["uid"] in latest
            ]

        try:
            return wait_for(pods)
        except TimeoutError:
            raise AssertionError(self.kubectl("get", "events")) from None


def _revision(resource):
    return resource["metadata"].get("annotations", {}).get("deployment.kubernetes.io/revision")


class ApiServer:
    """It can be stopped and started again, over the same etcd."""

    def __init__(self, launch, default):
        self._launch, self._default = launch, default

    def start(self):
        self._process, ask = self._launch(), self._default.attempt
        wait_for(lambda: ask("kubectl", "get", "--raw=/readyz").stdout == "ok", 90)

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextlib.contextmanager
def running_cluster(folder):
    """Yields the namespace `default`, with its `api_server`. Each server's log is in `folder`."""
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, token, authority = free_port(), secrets.token_hex(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.private_key_pem.write_to_path(folder / "accounts.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    (folder / "kubeconfig").touch(0o600)
    (folder / "kubeconfig").write_text(
        f"""
        current-context: test
        contexts: [{{name: test, context: {{cluster: test, user: test}}}}]
        users: [{{name: test, user: {{token: "{token}"}}}}]
        clusters:
          - name: test
            cluster: {{server: "https://127.0.0.1:{port}", certificate-authority: ca.pem}}
        """
    )
    default = Namespace(folder, "default")
    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            log = stack.enter_context((folder / f"{program}.log").open("a"))
            process = stack.enter_context(started(program, *flags, cwd=folder, stderr=log))
            stack.callback(process.kill)  # Nothing of theirs is kept, and a clean stop is slow.
            return process

        start(
            "etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            "--unsafe-no-fsync",
        )
        launch = partial(
            start,
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",  # It would refuse a loopback address.
            "--service-cluster-ip-range=10.0.0.0/24,fd00:1::/112",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            "--service-account-key-file=accounts.pem",
            "--service-account-signing-key-file=accounts.pem",
        )
        default.api_server = ApiServer(launch, default)
        default.api_server.start()
        start(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            "--secure-port=0",
            "--leader-elect=false",
            "--controllers=deployment,replicaset,serviceaccount,garbagecollector,disruption",
            "--controllers=endpointslice",
        )
        yield default
