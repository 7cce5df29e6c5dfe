"""Values for the Helm chart."""

from pathlib import Path

import yaml

CHART = "deploy/chart"
GPU = {"name": "gpu", "adapter": "vllm", "url": "http://vllm:8000", "models": ["m"]}
PODS = GPU | {"pool": "kubernetes"}
TLS = {"cert": "/etc/laneway-secrets/tls/tls.crt", "key": "/etc/laneway-secrets/tls/tls.key"}
REDIS, POSTGRES = "redis://store:6379", "postgresql://laneway@db/laneway"
IMAGE = {"image": "laneway:0.1.0"}
FLEET = IMAGE | yaml.safe_load(Path("deploy/keda/values.yaml").read_text())


def least(config=(), **values):
    return IMAGE | {"config": {"backends": [GPU], "allow_anonymous": True} | dict(config)} | values


ADMIN = {"existingSecret": "admin"}
SCRAPE = {"enabled": True, "sendsAdminKey": True}
VOLUME = {"enabled": True}
#: The last release's chart took these too.
RELEASED_VALUE_SETS = {
    "least": least(),
    "fleet": FLEET,
    "volume": least(persistence={"enabled": True, "storageClass": "fast"}),
    "no jobs": least({"coordination": REDIS, "jobs": {"max_active": 0}}, replicas=3),
    "tuned": least(
        {
            "tls": TLS | {"doors": ["grpc", "http", "admin"]},
            "backends": [GPU | {"limits": {"tokens_per_day": 200_000_000}}],
        },
        secrets={"files": ["tls"]},
        env=[{"name": "PGSSLMODE", "value": "require"}],
        listenHost="[::]",
        drain={"delaySeconds": 0, "connectionAgeSeconds": 7, "graceSeconds": 600},
        service={"type": "LoadBalancer", "annotations": {"a": "b"}},
        serviceMonitor={"enabled": True, "labels": {"a": "b"}, "tlsConfig": {"serverName": "x"}},
        podDisruptionBudget={"maxUnavailable": "25%"},
        imagePullSecrets=[{"name": "pull"}],
        nodeSelector={"a": "b"},
        tolerations=[{"operator": "Exists"}],
        podLabels={"a": "b"},
        podAnnotations={"a": "b"},
    ),
}
VALUE_SETS = RELEASED_VALUE_SETS | {
    "pods": least({"backends": [PODS]}),
    "workers": least(workers=4, resources={"requests": {"cpu": 4, "memory": "2Gi"}}),
    "auto workers": least(workers="auto", resources={"limits": {"cpu": "2500m"}}),
    "admin": least({"admin": {"usage_retention": "30d"}}, admin=ADMIN, persistence=VOLUME),
    "admin of a fleet": FLEET | {"admin": ADMIN | {"secretKey": "token"}, "serviceMonitor": SCRAPE},
    "certificates": IMAGE
    | {
        "config": {"backends": [GPU], "tls": TLS | {"client_ca": TLS["cert"]}},
        "secrets": {"files": ["tls"]},
    },
    "trial": least(persistence={"enabled": False}, networkPolicy={"enabled": False}),
    "own claim": least(persistence=VOLUME | {"existingClaim": "mine"}),
    "placed": least(
        imagePullPolicy="Always",
        logLevel="error",
        priorityClassName="high",
        affinity={
            "podAntiAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "rack"}]
            }
        },
        podSecurityContext={"runAsUser": 2000},
        podDisruptionBudget={"enabled": False},
        resources=None,
    ),
}
