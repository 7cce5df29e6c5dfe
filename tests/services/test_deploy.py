"""The chart, the KEDA example and the Compose file, as far as they go with no cluster or Docker."""

import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import kubernetes_validate
import pytest
import yaml

from laneway.config.schema import Config
from laneway.policy.pairs import find_pairs
from tests.support.chart import (
    ADMIN,
    CHART,
    FLEET,
    GPU,
    IMAGE,
    PODS,
    POSTGRES,
    REDIS,
    SCRAPE,
    TLS,
    VALUE_SETS,
    VOLUME,
    least,
)
from tests.support.process import LANEWAY, get, run, started, wait_for, write_config
from tests.support.prometheus import DASHBOARD, RULES
from tests.support.rig import free_port

pytestmark = pytest.mark.services

CUSTOM_KINDS = {"ServiceMonitor", "PrometheusRule", "ScaledObject"}


def helm(*arguments, values):
    flags = ("--namespace", "laneway", "--values", "-")
    return run(*arguments, *flags, program="helm", input=json.dumps(values))


def by_name(text):
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(text) if d}


def render(values, chart=CHART):
    result = helm("template", "laneway", chart, values=values)
    assert result.returncode == 0, result.stderr
    return by_name(result.stdout)


def pod(manifests):
    return manifests["Deployment", "laneway"]["spec"]["template"]


def file_in(manifests):
    return manifests["ConfigMap", "laneway"]["data"]["laneway.yaml"]


def validate(manifests):
    for (kind, _), manifest in manifests.items():
        if kind not in CUSTOM_KINDS:
            kubernetes_validate.validate(manifest, "1.27", strict=True)


@pytest.mark.parametrize("name", VALUE_SETS)
def test_the_chart_renders_valid_manifests_and_a_sound_configuration(name, tmp_path):
    linted = helm("lint", "--strict", CHART, values=VALUE_SETS[name])
    assert linted.returncode == 0, linted.stdout + linted.stderr
    validate(manifests := render(VALUE_SETS[name]))
    (path := tmp_path / "laneway.yaml").write_text(file_in(manifests))
    checked = run("check", "--strict", path)
    assert checked.returncode == 0, checked.stderr

    config, spec = Config.model_validate(yaml.safe_load(path.read_text())), pod(manifests)["spec"]
    need_s = config.shutdown_delay_s + config.shutdown_grace_s + 10
    assert 0 <= spec["terminationGracePeriodSeconds"] - round(need_s, 3) < 1
    (container,) = spec["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {protocol: address.port for protocol, address in config.listen}
    has_tls = config.tls and "admin" in config.tls.doors
    assert container["livenessProbe"]["httpGet"]["scheme"] == ("HTTPS" if has_tls else "HTTP")
    folders = {Path(mount["mountPath"]) for mount in container["volumeMounts"]}
    assert {file.parent for file in config.files()} <= folders
    assert not any("subPath" in mount for mount in container["volumeMounts"])
    public = manifests["Service", "laneway"]["spec"]["ports"]
    assert {port["targetPort"] for port in public} == {"grpc", "http"}


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (least(image=""), "build deploy/Dockerfile"),
        (IMAGE, "config.backends is empty"),
        (least({"allow_anonymous": False}), "set config.tenants"),
        (least({"state": POSTGRES}, replicas=2), "needs config.coordination"),
        (least({"coordination": REDIS}, replicas=2), "needs a postgresql:// URL"),
        (least({"state": "/data"}), "set persistence.enabled"),
        (least(replicas=2, persistence={"enabled": True}), "one replica's SQLite"),
        (least({"Shutdown-Grace": "5m"}), "use drain.graceSeconds"),
        (least({"state": "postgresql://laneway:word@db/laneway"}), "put it in a Secret"),
        (least({"state": POSTGRES + "?sslmode=require&password=word"}), "put it in a Secret"),
        (least({"coordination": "redis://:word@store"}), "put it in a Secret"),
        (least({"backends": [GPU | {"api_key": "word"}]}), "put it in a Secret"),
        (least({"tls": TLS | {"client_ca": "ca", "doors": "admin"}}), "leave admin out"),
        (least({"workers": 2}), "use the top-level value `workers`"),
        (least(workers=0), "workers"),
        (least(workers="many"), "workers"),
        (least(workers=6), "resources.limits.memory to 2304Mi"),
        (least(workers=2, resources={"limits": {"memory": "0.8G"}}), "to 768Mi"),
        (least(workers=2, resources={"limits": {"memory": 800_000_000}}), "to 768Mi"),
        (VALUE_SETS["trial"] | {"admin": ADMIN}, "outlives a pod"),
        (least(serviceMonitor=SCRAPE), "needs admin.existingSecret"),
        (VALUE_SETS["no jobs"] | {"admin": ADMIN}, "outlives a pod"),
        (least({"admin": {"api_key_env": "KEY"}}), "set admin.existingSecret"),
        (least({"admin": {"api_key": "word"}}), "put it in a Secret"),
        (least({"admin": {"API-key-env": "KEY"}}, admin=ADMIN, persistence=VOLUME), "take it out"),
        (least({"backends": [PODS | {"url": "http://a.b.com"}]}), "SERVICE.NAMESPACE"),
        (least(replicaCount=2), "replicaCount"),
    ],
)
def test_the_chart_refuses_what_would_serve_wrongly_and_says_what_to_do(values, advice):
    result = helm("template", "laneway", CHART, values=values)
    assert result.returncode != 0
    assert advice in result.stderr


@pytest.mark.parametrize(
    ("change", "rolls"),
    [
        ({"backends": [GPU, GPU | {"name": "b"}], "classes": {"standard": {"ttft": "1s"}}}, False),
        ({"tls": TLS | {"cert": "renewed"}}, False),
        ({"tls": None}, True),
        ({"tls": TLS | {"client_ca": "ca"}}, True),
        ({"tls": TLS | {"doors": ["http"]}}, True),
        ({"state": POSTGRES}, True),
        ({"coordination": REDIS}, True),
        ({"tracing": {}}, True),
        ({"request-log": "requests.jsonl"}, True),
    ],
)
def test_pods_roll_only_for_a_change_that_cannot_be_reloaded(change, rolls):
    before, after = render(least({"tls": TLS})), render(least({"tls": TLS} | change))
    assert file_in(before) != file_in(after)
    assert (pod(before) != pod(after)) == rolls


@pytest.mark.parametrize(
    ("values", "has_claim", "stores_responses"),
    [
        (least(), True, True),
        (least(admin=ADMIN), True, True),
        (least(replicas=0), True, True),
        (least({"State": POSTGRES}), False, True),
        (VALUE_SETS["trial"], False, True),
        (VALUE_SETS["no jobs"], False, False),
    ],
)
def test_the_state_outlives_a_pod_unless_that_is_declined(values, has_claim, stores_responses):
    manifests = render(values)
    (state,) = (each for each in pod(manifests)["spec"]["volumes"] if each["name"] == "state")
    assert ("persistentVolumeClaim" in state) == has_claim
    assert (("PersistentVolumeClaim", "laneway") in manifests) == has_claim
    config = Config.model_validate(yaml.safe_load(file_in(manifests)))
    assert config.responses.store == stores_responses


@pytest.mark.parametrize(
    ("policy", "admitted"),
    [
        ({}, ["prometheus"]),
        ({"adminFrom": []}, []),
        ({"adminFrom": [{"podSelector": {"matchLabels": {"app": "agent"}}}]}, ["agent"]),
    ],
)
def test_only_the_listed_pods_reach_the_admin_port(policy, admitted):
    manifests = render(least(networkPolicy=policy))
    spec = manifests["NetworkPolicy", "laneway"]["spec"]
    assert spec["podSelector"]["matchLabels"] == pod(manifests)["metadata"]["labels"]
    callers, *admin = spec["ingress"]
    assert callers == {"ports": [{"port": 50051}, {"port": 8080}]}
    assert [rule["ports"] for rule in admin] == [[{"port": 9464}]] * len(admitted)
    selectors = [peer["podSelector"]["matchLabels"] for rule in admin for peer in rule["from"]]
    assert [name for each in selectors for name in each.values()] == admitted


def test_each_namespace_that_a_pool_names_gets_a_role_with_the_least_rights():
    backends = [
        PODS,
        GPU | {"name": "dns", "url": "http://other.elsewhere.svc", "pool": True},
        PODS | {"name": "a", "url": "http://A.serving:8000/v1"},
        {"Name": "b", "URL": "b.serving.svc.cluster.local.", "Pool": {"Discovery": "Kubernetes"}},
    ]
    result = helm("template", "laneway", CHART, values=least({"backends": backends}))
    made = [*filter(None, yaml.safe_load_all(result.stdout))]
    roles = {d["metadata"]["namespace"]: d["rules"] for d in made if d["kind"] == "Role"}
    slices = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"]}
    services = {"apiGroups": [""], "resources": ["services"], "verbs": ["get"]}
    assert roles == {
        namespace: [slices | {"verbs": ["list", "watch"]}, services | {"resourceNames": names}]
        for namespace, names in {"laneway": ["vllm"], "serving": ["a", "b"]}.items()
    }
    bound = {d["metadata"]["namespace"]: d["subjects"] for d in made if d["kind"] == "RoleBinding"}
    account = {"kind": "ServiceAccount", "name": "laneway", "namespace": "laneway"}
    assert bound == {namespace: [account] for namespace in roles}


@pytest.mark.parametrize(
    ("backend", "values", "account", "kinds"),
    [
        (GPU, {}, None, set()),
        (GPU, {"serviceAccount": {"annotations": {"a": "b"}}}, "laneway", {"ServiceAccount"}),
        (PODS, {}, "laneway", {"ServiceAccount", "Role"}),
        (PODS, {"serviceAccount": {"existingName": "mine"}}, "mine", {"Role"}),
        (PODS, {"rbac": {"create": False}}, "laneway", {"ServiceAccount"}),
    ],
)
def test_a_pod_has_a_token_only_for_a_kubernetes_pool(backend, values, account, kinds):
    validate(manifests := render(least({"backends": [backend]}, **values)))
    spec = pod(manifests)["spec"]
    assert spec.get("serviceAccountName") == account
    assert spec["automountServiceAccountToken"] == (backend is PODS)
    assert {kind for kind, _ in manifests} & {"ServiceAccount", "Role"} == kinds


def test_pods_roll_for_a_change_of_workers():
    assert pod(render(least(workers=2))) != pod(render(least(workers=3)))


def test_the_rendered_configuration_starts_and_passes_the_probes_with_no_backend_up(tmp_path):
    absent = GPU | {"url": f"http://localhost:{free_port()}", "pool": True}
    manifests = render(least({"backends": [absent]}, drain={"delaySeconds": 0}))
    config = yaml.safe_load(file_in(manifests)) | {"listen": {}, "state": str(tmp_path / "state")}
    path, listen = write_config(tmp_path, *config.pop("backends"), **config)
    (container,) = pod(manifests)["spec"]["containers"]
    with started(LANEWAY, "serve", "--config", path) as process:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            url = f"http://{listen['admin']}{container[probe]['httpGet']['path']}"
            assert wait_for(lambda url=url: get(url)) == "ok\n"
    assert process.returncode == 0


def test_the_packaged_chart_carries_the_rules_and_the_dashboard_unchanged(tmp_path):
    assert run("package", CHART, "--destination", tmp_path, program="helm").returncode == 0
    manifests = render(FLEET, next(tmp_path.glob("*.tgz")))
    dashboard = manifests["ConfigMap", "laneway-dashboard"]["data"]["laneway.json"]
    assert json.loads(dashboard) == json.loads(DASHBOARD.read_text())
    rules = manifests["PrometheusRule", "laneway"]["spec"]
    assert rules == yaml.safe_load(RULES.read_text())
    (path := tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    checked = run("check", "rules", path, program="promtool")
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_the_disaggregated_example_gives_each_pool_the_role_that_its_engines_have():
    validate(example := by_name(Path("deploy/disaggregated/vllm.yaml").read_text()))
    values = yaml.safe_load(Path("deploy/disaggregated/values.yaml").read_text())
    render(IMAGE | values)
    config = Config.model_validate(values["config"])
    assert [each.name for each in find_pairs(config)["decode"]] == ["prefill"]
    for pool, kv_role in zip(config.backends, ("kv_producer", "kv_consumer"), strict=True):
        host = urlsplit(pool.url).hostname
        pod = example["Deployment", host]["spec"]["template"]
        assert example["Service", host]["spec"]["selector"] == pod["metadata"]["labels"]
        model, *_, transfer = pod["spec"]["containers"][0]["args"]
        assert [model] == list(pool.models.values())
        assert json.loads(transfer.partition("=")[2])["kv_role"] == kv_role


def test_the_keda_example_asks_for_the_job_and_the_pool_that_the_chart_makes():
    validate(example := by_name(Path("deploy/keda/vllm.yaml").read_text()))
    manifests, (pool,) = render(FLEET), FLEET["config"]["backends"]
    monitor = manifests["ServiceMonitor", "laneway"]["spec"]
    admin = manifests["Service", "laneway-admin"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= admin.items()
    job = monitor["endpoints"][0]["relabelings"][0]["replacement"]
    scaled = example["ScaledObject", "vllm"]["spec"]
    query = scaled["triggers"][0]["metadata"]["query"]
    assert query == f'max(laneway_backends_wanted{{job="{job}", pool="{pool["name"]}"}})'
    assert ("Deployment", scaled["scaleTargetRef"]["name"]) in example
    host, port = pool["url"].removeprefix("http://").split(":")
    service = example["Service", host]["spec"]
    assert (service["clusterIP"], service["ports"][0]["port"]) == ("None", int(port))


@pytest.mark.parametrize("key", ["a key", ""])
def test_compose_accepts_its_file_once_it_has_a_key(key):
    command = ("--file", "deploy/compose/compose.yaml", "config", "--quiet")
    result = run(*command, program="docker-compose", env=os.environ | {"LANEWAY_API_KEY": key})
    assert (result.returncode == 0) == bool(key), result.stderr
    assert key or "LANEWAY_API_KEY" in result.stderr
