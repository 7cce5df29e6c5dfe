"""The chart on a real API server, and the gateway run from the Pods that it makes."""

import asyncio
import contextlib
import itertools
import subprocess

import aiohttp
import psutil
import pytest
import trustme

from tests.support.admin import Commands
from tests.support.backend import delta, ending
from tests.support.chart import (
    ADMIN,
    CHART,
    GPU,
    IMAGE,
    POSTGRES,
    RELEASED_VALUE_SETS,
    TLS,
    VALUE_SETS,
    VOLUME,
    least,
)
from tests.support.cluster import Namespace, running_cluster
from tests.support.kubelet import Container
from tests.support.process import run, wait_for
from tests.support.redis import Store
from tests.support.release import LAST_RELEASE
from tests.support.rig import Rig, until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(300)]

MONITORING_KINDS = "ServiceMonitor", "PrometheusRule"
KINDS = ",".join(
    (
        "all",
        "configmaps",
        "pvc",
        "poddisruptionbudgets",
        "networkpolicies",
        *MONITORING_KINDS,
        "roles",
        "rolebindings",
    )
)
QUICK_DRAIN = {"delaySeconds": 0, "connectionAgeSeconds": 1, "graceSeconds": 20}
_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its folder. It knows the Prometheus Operator's kinds, but not their schemas."""
    with running_cluster(folder := tmp_path_factory.mktemp("cluster")) as default:
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        version = {"name": "v1", "served": True, "storage": True}
        for kind in MONITORING_KINDS:
            group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [version | {"schema": {"openAPIV3Schema": schema}}],
            }
            metadata = {"name": f"{plural}.{group}"}
            default.apply(
                "apiextensions.k8s.io/v1", "CustomResourceDefinition", metadata, spec=spec
            )
        default.kubectl("wait", "crd", "--all", "--for=condition=Established")
        default.kubectl("create", "priorityclass", "high", "--value=1")
        yield folder


@pytest.fixture
def namespace(cluster):
    namespace = Namespace(cluster, f"test-{next(_numbers)}")
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    namespace.apply("v1", "Namespace", {"name": namespace.name, "labels": labels})
    return namespace


@pytest.fixture(scope="module")
def released_chart(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    if run("archive", LAST_RELEASE, "deploy", "-o", folder / "tar", program="git").returncode:
        pytest.skip(f"this clone lacks {LAST_RELEASE}")
    subprocess.run(["tar", "xf", "tar"], cwd=folder, check=True)
    return folder / CHART


@pytest.fixture
def run_pod(namespace, tmp_path):
    """Runs a Pod's gateway, and gives a client of it."""

    @contextlib.asynccontextmanager
    async def run_pod(pod):
        container = Container(namespace, pod, tmp_path)
        async with contextlib.AsyncExitStack() as stack:
            running = container.running()  # In threads: the backend is on this event loop.
            await asyncio.to_thread(running.__enter__)
            stack.push_async_exit(lambda *error: asyncio.to_thread(running.__exit__, *error))
            connector = aiohttp.TCPConnector(force_close=True)
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
            rig = Rig.at(container.addresses, session)
            stack.push_async_callback(rig.close)
            rig.container, rig.command = container, Commands(rig.address)
            await until(lambda: succeeds(rig, f"{rig.admin}/readyz"))
            yield rig

    return run_pod


async def succeeds(rig, url, key=""):
    async with rig.session.get(url, headers={"x-api-key": key}) as reply:
        return reply.ok


def deploy(namespace, values, *flags, chart=CHART):
    """Installs or upgrades, and returns the Pods that Kubernetes then makes."""
    namespace.helm("upgrade", "--install", "laneway", chart, "--values=-", *flags, given=values)
    return namespace.new_pods("laneway")


def uninstall(namespace):
    """Returns the kinds that are left once the Pods have gone."""
    namespace.helm("uninstall", "laneway")
    wait_for(lambda: not namespace.get("replicasets,pods")["items"])
    return [each["kind"] for each in namespace.get(KINDS)["items"]]


def put_secret(namespace, name, **data):
    namespace.apply("v1", "Secret", {"name": name}, stringData=data)


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def test_the_namespace_refuses_a_pod_that_may_be_root(namespace):
    with pytest.raises(AssertionError, match="violate PodSecurity"):
        deploy(namespace, least(podSecurityContext={"runAsNonRoot": False}))
    wait_for(lambda: "violates PodSecurity" in namespace.kubectl("get", "events"))
    assert not namespace.get("pods")["items"]


@pytest.mark.parametrize("name", VALUE_SETS)
def test_each_option_is_installed_turned_off_and_on_and_removed(namespace, name):
    # Kubernetes lets no claim change its storage class, so that option goes off with its claim.
    off = least(persistence={"enabled": False}) if name == "volume" else least()
    for values in (VALUE_SETS[name], off, VALUE_SETS[name]):
        labels = deploy(namespace, values)[0]["metadata"]["labels"]
        for service in namespace.get("services")["items"]:
            assert service["spec"]["selector"].items() <= labels.items()
    assert uninstall(namespace) == ["PersistentVolumeClaim"]


@pytest.mark.parametrize("name", RELEASED_VALUE_SETS)
def test_an_upgrade_from_the_last_release_changes_only_the_grace_period(
    namespace, released_chart, name
):
    def spec(values, *flags, chart=CHART):
        found = deploy(namespace, values, *flags, chart=chart)[0]["spec"]
        return found | {"terminationGracePeriodSeconds": None}

    before = spec(values := RELEASED_VALUE_SETS[name], chart=released_chart)
    assert spec({}, "--reuse-values") == before
    kept = {"persistence": {"enabled": False}} | values  # The default is now a claim.
    assert spec(kept) == before


@pytest.mark.parametrize("server_side", ["true", "false"])
def test_an_install_of_the_last_release_takes_the_new_options(
    namespace, released_chart, server_side
):
    deploy(namespace, least(), f"--server-side={server_side}", chart=released_chart)
    new = {"workers": 2, "admin": ADMIN, "persistence": VOLUME}
    (pod,) = deploy(namespace, new, "--reuse-values")
    assert "admin-key" in [volume["name"] for volume in pod["spec"]["volumes"]]
    assert uids(namespace.get("pods")["items"]) == uids([pod])  # One at a time has the volume.


@pytest.mark.parametrize(
    ("values", "warning"),
    [
        (least(), None),
        (VALUE_SETS["trial"], "spending against caps are lost"),
        (VALUE_SETS["no jobs"], "previous_response_id"),
        (least({"state": POSTGRES}, workers=2), "resources.requests.cpu=2"),
        (least({"state": POSTGRES}, workers="auto"), "the node's cores"),
        (least({"state": POSTGRES}, workers=2, resources={"requests": {"cpu": "2000m"}}), None),
        (VALUE_SETS["admin"], None),
    ],
)
def test_it_warns_of_what_would_be_lost_or_starved(namespace, values, warning):
    notes = namespace.helm("install", "laneway", CHART, "--values=-", given=values)
    assert warning in notes if warning else "WARNING" not in notes


def administered(backend, config=(), **values):
    """Values with an admin, and a tenant whose cap is spent by one stored response."""
    backends = [GPU | {"url": backend.url}, GPU | {"name": "spare", "url": backend.url}]
    tenants = [{"name": "t", "limits": {"tokens_per_day": 5000}}]
    config = {"backends": backends, "tenants": tenants} | dict(config)
    return IMAGE | {"config": config, "admin": ADMIN, "drain": QUICK_DRAIN} | values


async def leave_state(rig, backend):
    """Issues a key, drains a backend, stores a response and spends the cap."""
    key = (await rig.command.json("keys", "create", "--tenant", "t"))["key"]
    await rig.command("backends", "drain", "spare")
    backend.answer([delta(content="a"), *ending(prompt=6000)])
    url, body = f"{rig.url}/v1/responses", {"model": "m", "input": "hi"}
    async with rig.session.post(url, json=body, headers={"x-api-key": key}) as reply:
        assert reply.ok, await reply.text()
        return key, (await reply.json())["id"]


async def assert_state_is_kept(rig, key, response):
    assert await succeeds(rig, f"{rig.url}/v1/responses/{response}", key)
    assert (await rig.command.json("usage"))[0]["prompt_tokens"] == 6000
    states = {each["name"]: each["state"] for each in await rig.command.json("backends", "list")}
    assert states["spare"] in ("draining", "drained")
    async with rig.post(headers={"x-api-key": key}) as reply:
        assert reply.status == 429


async def test_a_claim_keeps_the_state_of_workers_across_a_reinstall(namespace, run_pod, backend):
    put_secret(namespace, "admin", key="admin")
    values = administered(backend, workers=2, persistence=VOLUME)
    async with run_pod(*deploy(namespace, values)) as rig:
        assert len(psutil.Process(rig.container.process.pid).children()) == 2
        left = await leave_state(rig, backend)
    assert uninstall(namespace) == ["PersistentVolumeClaim"]
    async with run_pod(*deploy(namespace, values)) as rig:
        await assert_state_is_kept(rig, *left)


async def test_postgres_keeps_the_state_of_replicas(namespace, run_pod, backend, postgres):
    put_secret(namespace, "admin", key="admin")
    put_secret(namespace, "stores", REDIS_PASSWORD="word")
    with Store("--requirepass", "word") as store:
        coordination = {"url": store.url, "password_env": "REDIS_PASSWORD"}
        config = {"state": postgres.new_database(), "coordination": coordination}
        deploy(namespace, administered(backend, config, replicas=2, secrets={"env": ["stores"]}))
        wait_for(lambda: len(namespace.new_pods("laneway")) == 2)
        first, second = namespace.new_pods("laneway")
        async with run_pod(second) as other:
            async with run_pod(first) as rig:
                await other.until_metric("replicas", 2)
                left = await leave_state(rig, backend)
            await assert_state_is_kept(other, *left)


async def test_a_new_admin_key_and_configuration_reach_running_workers(namespace, run_pod, backend):
    put_secret(namespace, "admin", key="admin")
    values = administered(backend, workers=2, persistence=VOLUME)
    async with run_pod(*(pods := deploy(namespace, values))) as rig:
        put_secret(namespace, "admin", key="rotated")
        values["config"]["tenants"].append({"name": "new"})
        assert uids(await asyncio.to_thread(deploy, namespace, values)) == uids(pods)
        rig.container.sync_volumes()
        await rig.until_metric("config_reloads_total", 1)
        assert await rig.command("keys", "create", "--tenant", "new", key="rotated")
        await rig.command("keys", "list", key="admin", status=1)
    assert "rotated" not in namespace.kubectl("get", KINDS, "--output=json")


async def test_stopping_workers_turn_unready_and_finish_a_reply(namespace, run_pod, backend):
    backend.answer([delta(content="a"), go_on := asyncio.Event(), delta(content="b"), *ending()])
    values = least({"backends": [GPU | {"url": backend.url}]}, workers=2, drain=QUICK_DRAIN)
    async with run_pod(*deploy(namespace, values)) as rig:
        asking = asyncio.create_task(rig.ask("grpc"))
        await until(lambda: backend.seen)
        rig.container.process.terminate()
        await until(lambda: not rig.container.probe("readinessProbe"))
        assert rig.container.probe("livenessProbe")
        go_on.set()
        assert (await asking).text == "ab"
        await until(lambda: rig.container.process.poll() == 0, 30)


def test_workers_pass_the_probes_over_tls_with_no_backend_up(namespace, tmp_path, backend):
    (authority := trustme.CA()).cert_pem.write_to_path(trusted := tmp_path / "ca.pem")
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes().decode()
    put_secret(namespace, "tls", **{"tls.crt": pem, "tls.key": pem})
    backend.stop()
    tls = TLS | {"doors": ["grpc", "http", "admin"]}
    config = {"tls": tls, "backends": [GPU | {"url": backend.url}]}
    values = least(config, workers="auto", secrets={"files": ["tls"]}, drain=QUICK_DRAIN)
    with Container(namespace, *deploy(namespace, values), tmp_path, trusted).running() as container:
        assert container.probe("readinessProbe")
