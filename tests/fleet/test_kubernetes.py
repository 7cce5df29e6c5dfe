"""`pool: kubernetes` against a scripted API server. tests/kubernetes has the real one."""

import asyncio
import json
import sys

import msgspec
import pytest

from laneway.cli.check import run_check
from laneway.config.schema import Config
from laneway.core.errors import SetupError
from laneway.core.pools import Member, Service, address_in, service_in
from laneway.fleet.kubernetes.slices import Slice, ready_members
from tests.support.api_server import END, TOKEN, FakeApiServer, endpoint, endpoint_slice
from tests.support.backend import delta, ending
from tests.support.process import run, write_config
from tests.support.rig import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2")
ONE, TWO, SIX = "127.0.0.1", "127.0.0.2", "2001:db8::1"
FORM = {"name": "p", "adapter": "vllm", "url": "http://vllm.serving:8000", "pool": "kubernetes"}
WATCH = "laneway.fleet.kubernetes.watch"


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    await (server := FakeApiServer(tmp_path)).start()
    monkeypatch.setenv("KUBECONFIG", str(server.write_kubeconfig()))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    for name in ("FIRST_PAUSE_S", "LONGEST_PAUSE_S", "REFUSED_PAUSE_S"):
        monkeypatch.setattr(f"{WATCH}.{name}", 0.02)
    yield server
    await server.stop()


@pytest.fixture
async def pods(fake):
    first = await fake()
    return {ONE: first, TWO: await fake(port=first.port, host=TWO)}


@pytest.fixture
def port(pods):
    return pods[ONE].port


@pytest.fixture
def entry(port):
    return FORM | {"url": f"http://vllm.serving:{port}", "models": "m"}


@pytest.fixture
async def rig(serve, cluster, entry, port):
    """A gateway whose pool has the pod at ONE."""
    cluster.put("a", endpoint(ONE, "one"), http=port)
    return await serve(entry)


def members(rig):
    return [backend.settings.address() for backend in rig.gateway.fleet if backend.up]


def why_down(rig):
    return rig.gateway.fleet.backends["p"].down_reason


@pytest.mark.parametrize(
    ("url", "service"),
    [
        ("http://vllm.serving:8000", ("vllm", "serving", 8000)),
        ("http://vllm", ("vllm", "", 80)),
        ("https://VLLM.serving.svc/v1", ("vllm", "serving", 443)),
        ("http://vllm.serving.svc.cluster.local.:1", ("vllm", "serving", 1)),
    ],
)
@pytest.mark.parametrize("adapter", ["vllm", "sglang", "llamacpp", "openai"])
def test_each_form_of_a_services_name_is_an_owned_pool(url, service, adapter):
    config = Config.model_validate({"backends": [FORM | {"url": url, "adapter": adapter}]})
    assert "owned" in config.backends[0].tags
    assert service_in(config.backends[0].url) == Service(*service)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"url": "http://10.0.0.1:8000"}, "SERVICE.NAMESPACE"),
        ({"url": "http://api.example.com"}, "SERVICE.NAMESPACE"),
        ({"pool": "kubernets"}, "did you mean 'kubernetes'"),
        ({"labels": "hosted", "models": "m"}, "servers that you own"),
    ],
)
def test_what_cannot_be_a_service_is_refused(keys, cause):
    with pytest.raises(ValueError, match=cause):
        Config.model_validate({"backends": [FORM | keys]})


@pytest.mark.parametrize("address", [ONE, SIX])
@pytest.mark.parametrize("number", [0, 9000])
def test_a_members_name_holds_its_address(address, number):
    assert address_in(Member(address, number).name_in("a:b")) == address


@pytest.mark.parametrize(
    ("slices", "addresses"),
    [
        ([[]], []),
        ([[endpoint(ONE)], [{"addresses": [TWO]}]], [ONE, TWO]),
        ([[endpoint(ONE, ready=None, terminating=None)]], [ONE]),
        ([[endpoint(ONE, ready=False)]], []),
        ([[endpoint(ONE, ready=True, serving=False)]], []),
        ([[endpoint(ONE, ready=True, terminating=True)]], []),
        ([[endpoint(ONE, "a")], [endpoint(ONE, "a", ready=False)]], [ONE]),
        ([[endpoint(ONE, "a")], [endpoint(ONE, "a", terminating=True)]], []),
        ([[endpoint(ONE, "new")], [endpoint(ONE, "old", terminating=True)]], [ONE]),
        ([[endpoint(SIX, "a")], [endpoint(ONE, "a")]], [ONE]),
        ([[endpoint(SIX, "a")], [endpoint(ONE, "a", ready=False)]], []),
        ([[endpoint(SIX, "a")], [endpoint(ONE, "b")]], [ONE, SIX]),
        ([[endpoint(SIX)], [endpoint(ONE)]], [ONE]),
        ([[endpoint(SIX)]], [SIX]),
        ([[endpoint("pod.example")]], []),
    ],
)
def test_each_ready_pod_is_one_member(slices, addresses):
    made = [json.dumps(endpoint_slice("s", *each, http=80)) for each in slices]
    for order in (made, made[::-1]):
        found = ready_members([msgspec.json.decode(s, type=Slice) for s in order], "http", 80)
        assert sorted(found) == [Member(address) for address in addresses]


async def test_a_ready_pod_serves_and_a_terminating_one_drains(rig, cluster, pods, port):
    pods[ONE].answer([delta(content="one"), go := asyncio.Event(), delta(content="!"), *ending()])
    stream = asyncio.create_task(rig.ask("http"))
    await until(lambda: pods[ONE].seen)
    cluster.put("b", endpoint(TWO, "two", ready=True), http=port)
    cluster.put("a", endpoint(ONE, "one", ready=False, serving=True, terminating=True), http=port)
    await until(lambda: members(rig) == [TWO])
    assert (await rig.ask("http")).backend == f"p@{TWO}"
    cluster.delete("a")
    cluster.delete("b")
    await until(lambda: not members(rig))
    go.set()
    assert (await stream).text == "one!"
    assert (cluster.count("list"), cluster.count("get")) == (1, 0)


async def test_a_pod_whose_address_changes_is_followed(rig, cluster, port):
    cluster.put("a", endpoint(TWO, "one"), http=port)
    await until(lambda: members(rig) == [TWO])


async def test_each_pod_is_called_on_its_own_target_port(serve, cluster, fake):
    servers = [await fake(), await fake()]
    cluster.service_ports = [{"name": "metrics", "port": 1}, {"name": "http", "port": 8000}]
    for name, server in zip("ab", servers, strict=True):
        cluster.put(name, endpoint(ONE, name), metrics=8000, http=server.port)
    rig = await serve(FORM)
    up = {backend.name for backend in rig.gateway.fleet if backend.up}
    assert up == {f"p@{ONE}:{server.port}" for server in servers}
    assert [server.canaries for server in servers] == [1, 1]
    assert (await rig.ask("grpc")).text == "one two three"


async def test_a_port_of_the_pods_own_needs_no_right_to_the_service(serve, cluster, entry, port):
    cluster.refusals["get"] = 403
    cluster.put("a", endpoint(ONE), metrics=1, web=port)
    assert members(await serve(entry)) == [ONE]


async def test_a_watch_that_ends_goes_on_from_its_bookmark(rig, cluster):
    cluster.send("BOOKMARK")
    cluster.send_raw(END)
    await until(lambda: cluster.count("watch") == 2)
    query = cluster.calls[-1][1]
    assert (query["resourceVersion"], query["allowWatchBookmarks"]) == (
        f"{cluster.version}",
        "true",
    )
    assert (cluster.count("list"), members(rig)) == (1, [ONE])


async def test_an_event_may_come_in_pieces(rig, cluster, port):
    event = {"type": "ADDED", "object": endpoint_slice("b", endpoint(TWO), http=port)}
    for byte in json.dumps(event).encode() + b"\n":
        cluster.send_raw(bytes([byte]))
        await asyncio.sleep(0)
    await until(lambda: members(rig) == [ONE, TWO])


@pytest.mark.parametrize("how", ["410 event", "410 status", "nonsense", "too long", "silence"])
async def test_a_broken_watch_is_followed_by_a_list_that_replaces_all(
    rig, cluster, port, how, monkeypatch, caplog
):
    del cluster.slices["a"]
    cluster.put("b", endpoint(TWO), http=port, silently=True)
    if how == "410 event":
        cluster.send("ERROR", {"kind": "Status", "code": 410})
    elif how == "410 status":
        cluster.refusals["watch"] = 410
        cluster.send_raw(END)
    elif how == "silence":
        monkeypatch.setattr(f"{WATCH}.SILENCE_S", 0.1)
        cluster.send_raw(END)
    else:
        monkeypatch.setattr(f"{WATCH}.MAX_REPLY_BYTES", 1000)
        cluster.send_raw(b"<html>\n" if how == "nonsense" else b" " * 1001)
    await until(lambda: members(rig) == [TWO])
    assert ("cannot be found" in caplog.text) == ("410" not in how)
    assert "crashed" not in caplog.text


async def test_the_last_known_pods_stay_while_the_api_server_is_away(
    rig, cluster, entry, port, caplog
):
    await cluster.stop()
    await until(lambda: "cannot be found" in caplog.text)
    await rig.reload(entry | {"labels": "eu"})
    assert (await rig.ask("http")).backend == f"p@{ONE}"
    cluster.put("a", endpoint(TWO), http=port)
    await cluster.start()
    await until(lambda: members(rig) == [TWO])


async def test_an_empty_pool_says_why_and_its_own_name_is_never_called(
    serve, cluster, pods, port, entry
):
    cluster.refusals["list"] = 403
    rig = await serve(entry | {"url": f"http://localhost:{port}"})  # Something listens there.
    assert "list endpointslices.discovery.k8s.io in the namespace serving" in why_down(rig)
    del cluster.refusals["list"]
    await until(lambda: "serving/localhost does not exist" in why_down(rig))
    assert not pods[ONE].connections
    await rig.reload(entry | {"url": f"vllm:{port}"})
    await until(lambda: len(cluster.watches) == 1)
    cluster.put("a", endpoint(ONE, ready=False), http=port)
    await until(lambda: "serving/vllm has no ready pod" in why_down(rig))
    bulk = asyncio.create_task(rig.ask("http", latency_class="batch"))
    await rig.until_metric("backends_wanted", 1, pool="p")
    cluster.put("a", endpoint(ONE), http=port)
    assert (await bulk).backend == f"p@{ONE}"


async def test_a_pods_token_is_read_again_for_each_call(serve, cluster, entry, port, monkeypatch):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", ONE)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setattr("laneway.fleet.kubernetes.api.SERVICE_ACCOUNT", cluster.folder)
    (cluster.folder / "namespace").write_text("serving\n")
    (cluster.folder / "token").write_text(TOKEN)
    rig = await serve(entry | {"url": f"http://vllm:{port}"})
    cluster.token = "rotated"
    (cluster.folder / "token").write_text("rotated\n")
    cluster.send_raw(END)
    await until(lambda: cluster.count("watch") == 2)
    cluster.put("a", endpoint(ONE), http=port)
    await until(lambda: members(rig) == [ONE])
    assert [verb for verb, _ in cluster.calls] == ["list", "watch", "watch"]


async def test_a_reload_starts_and_stops_watches_or_changes_nothing(
    rig, cluster, entry, pods, monkeypatch
):
    await rig.reload(entry, entry | {"name": "q", "pool": {"Discovery": "Kubernetes"}})
    assert (members(rig), cluster.count("watch")) == ([ONE, ONE], 1)
    await rig.reload({"name": "plain", "url": pods[TWO].url})
    await until(lambda: not cluster.watches)
    monkeypatch.delenv("KUBECONFIG")
    with pytest.raises(SetupError, match="backend p: there are no credentials"):
        await rig.reload(entry)
    assert (await rig.ask("http")).backend == "plain"


async def test_members_are_bounded(rig, cluster, port, monkeypatch, caplog):
    monkeypatch.setattr("laneway.fleet.source.MAX_MEMBERS", 1)
    cluster.put("b", endpoint(TWO), http=port)
    await until(lambda: "too many members" in caplog.text)
    assert [backend.name for backend in rig.gateway.fleet] == [f"p@{ONE}"]


async def check(folder, entry, capsys):
    path, _ = write_config(folder, entry)
    return await asyncio.to_thread(run_check, path, True, True), *capsys.readouterr()


async def test_a_check_counts_the_pods_and_probes_one(cluster, port, tmp_path, capsys):
    cluster.put("a", endpoint(ONE), endpoint(TWO), http=port)
    passed, out, errors = await check(tmp_path, FORM, capsys)
    assert (passed, errors) == (True, "")
    assert "the Service serving/vllm has 2 ready pods" in out
    assert f"backend p@{ONE}:{port} answers its health check" in out


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("token", "rejects the credentials"),
        ("list", "lacks the permission to list endpointslices.discovery.k8s.io"),
        ("watch", "lacks the permission to watch endpointslices.discovery.k8s.io"),
        ("get", "lacks the permission to get services/vllm in the namespace serving"),
        ("port", "has no TCP port 8000"),
        ("header", "its token is malformed"),
        ("command", "credential command gave no token"),
        ("yaml", "it is malformed"),
        ("file", "not found"),
        ("ca", "does not trust"),
        ("away", "cannot be reached"),
        ("extra", "needs Laneway's `kubernetes` extra"),
    ],
)
async def test_a_check_gives_one_line_with_no_secret(
    cluster, port, tmp_path, capsys, monkeypatch, fault, cause
):
    cluster.put("a", endpoint(ONE), http=port, metrics=1)
    cluster.service_ports = [{"name": "http", "port": 1 if fault == "port" else 8000}]
    cluster.refusals[fault] = 403
    command = {"command": "sh", "args": ["-c", f"echo {TOKEN} >&2; exit 1"]}
    match fault:
        case "token":
            cluster.token = "another"
        case "header":
            cluster.write_kubeconfig(token=f"{TOKEN}\nmore")
        case "command":
            version = {"apiVersion": "client.authentication.k8s.io/v1beta1"}
            cluster.write_kubeconfig(exec=command | version)
        case "yaml":
            (tmp_path / "kubeconfig").write_text(f"users: [token: {TOKEN}: }}")
        case "file":
            (tmp_path / "kubeconfig").unlink()
        case "ca":
            FakeApiServer(tmp_path)  # It writes another CA's certificate.
        case "away":
            await cluster.stop()
        case "extra":
            monkeypatch.setitem(sys.modules, WATCH, None)
    passed, out, errors = await check(tmp_path, FORM, capsys)
    (line,) = errors.splitlines()
    assert not passed
    assert line.startswith("error: backend p: ")
    assert cause in line
    assert TOKEN not in out + errors


def test_the_library_is_imported_only_for_a_kubernetes_pool():
    code = "import sys, laneway.gateway, laneway.cli.check; print('lightkube' in sys.modules)"
    assert run("-c", code, program=sys.executable).stdout == "False\n"
