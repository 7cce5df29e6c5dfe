# docs/deployment.md explains these, and ../keda/values.yaml is a full example.

# Required. No image is published: build deploy/Dockerfile, and push it where the cluster can pull.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# More than one needs config.coordination, and a PostgreSQL URL in config.state.
replicas: 1
# Processes in each pod, or `auto`. They share `resources`: request a CPU and 512Mi for each.
workers: 1

# Turns on usage, issued keys, drains and `laneway why`. It needs persistence or PostgreSQL.
admin:
  existingSecret: "" # A Secret that holds the admin key. It is followed while the gateway runs.
  secretKey: key

# The gateway's configuration, as in docs/configuration.md. It goes into a ConfigMap, so it names
# keys and never holds them. The chart sets listen, workers, connection_age, the two shutdown_ keys
# and the admin's key.
config: {}

# Names of Secrets that already exist.
secrets:
  env: [] # Each key becomes a variable, read when a pod starts.
  files: [] # Each key becomes /etc/laneway-secrets/SECRET/KEY, followed while it runs.

# Variables that are not secret, as in a container's `env`.
env: []
logLevel: info
listenHost: 0.0.0.0 # "[::]" in an IPv6 cluster.

drain:
  delaySeconds: 10 # How long your load balancers take to drop a pod.
  connectionAgeSeconds: 30 # How soon long-lived connections spread over new pods.
  graceSeconds: 120 # The longest reply that should outlive a rollout.

# A volume for one replica's SQLite.
persistence:
  # Unset, there is one unless you have PostgreSQL or several replicas. With `false`, jobs, stored
  # responses and the spending against caps are lost with the pod.
  enabled: null
  existingClaim: ""
  storageClass: ""
  size: 20Gi

service:
  type: ClusterIP
  annotations: {}

# The chart makes one if a backend has `pool: kubernetes`, or if there are annotations.
serviceAccount:
  existingName: "" # One of your own, to use instead.
  annotations: {} # Such as those that tie it to a cloud's identity.
rbac:
  create: true # A Role and a RoleBinding in each namespace that a Kubernetes pool names.

# The two lists hold a NetworkPolicy's peers.
networkPolicy:
  enabled: true
  callersFrom: [] # Who may reach the gRPC and HTTP ports. Empty, anyone may.
  adminFrom: # Who may reach the admin port. Empty, nobody may.
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
      podSelector:
        matchLabels: {app.kubernetes.io/name: prometheus}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# For the whole pod. A worker relays on one core, and each of several needs 384Mi of the limit.
# A CPU limit would stall every stream each time that it bit.
resources:
  requests: {cpu: "1", memory: 512Mi}
  limits: {memory: 2Gi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}

# These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  tlsConfig: {} # For when config.tls.doors includes admin.
  sendsAdminKey: false # The series by tenant are shown only to a scrape with the admin key.
# The rules and the dashboard cover every fleet that a Prometheus sees: enable them in one release.
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
