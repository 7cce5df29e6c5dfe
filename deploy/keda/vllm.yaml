# A pool of vLLM servers, from none to eight, sized by the gateway in values.yaml.
# It assumes the release `laneway` in the namespace `laneway`. Set serverAddress to your Prometheus.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  cooldownPeriod: 600 # From the last time that one was wanted, to none.
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600} # A server is slow to get back.
  triggers:
    - type: prometheus
      # Pods = ceil(query / threshold). `Value` would multiply that by the pods already there.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Every gateway reports the whole fleet's figure, so `max` and not `sum`.
        query: max(laneway_backends_wanted{job="laneway/laneway", pool="gpu"})
        threshold: "1"
        activationThreshold: "0"
        # No series is then an error that leaves the pool as it is, and not a wish for none.
        ignoreNullValues: "false"
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-headless
spec:
  clusterIP: None # Its name then resolves to each ready pod.
  selector: {app: vllm}
  ports: [{name: http, port: 8000}]
---
# vLLM asks for no key, so a pod that reached it would get round every tenant's limits.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: laneway}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  # No `replicas`: applying this again would undo KEDA's count.
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT.
      terminationGracePeriodSeconds: 150
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args: [openai/gpt-oss-20b, --enable-prompt-tokens-details, --shutdown-timeout=90]
          env:
            # Or a public media URL could lead to a private one.
            - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
          ports: [{name: http, containerPort: 8000}]
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # It serves on until DNS caches (30 s) and the gateways (6 s) have let it go.
            preStop: {exec: {command: [sleep, "45"]}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - {name: cache, emptyDir: {}} # A shared volume here spares each new pod the download.
