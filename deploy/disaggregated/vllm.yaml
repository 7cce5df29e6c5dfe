# One prefill engine and two decode engines, which pass KV caches over NIXL.
# Add your cluster's RDMA resource to each container, or the caches will travel over TCP.
# ../keda/vllm.yaml explains the other settings, and shows how to scale a pool.

# Neither vLLM nor NIXL asks for a key, so only the gateway and the other engines may reach an engine.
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
      ports: [{port: 8000}]
    - from:
        - podSelector:
            matchLabels: {app: vllm}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-prefill
spec:
  clusterIP: None
  selector: {app: vllm, role: prefill}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-prefill
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm, role: prefill}
  template:
    metadata:
      labels: {app: vllm, role: prefill}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args:
            - openai/gpt-oss-20b
            - --enable-prompt-tokens-details
            - --shutdown-timeout=90
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env:
            # The default is localhost, at which no other pod could reach it.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
          ports: [{name: http, containerPort: 8000}]
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: {exec: {command: [sleep, "45"]}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-decode
spec:
  clusterIP: None
  selector: {app: vllm, role: decode}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-decode
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm, role: decode}
  template:
    metadata:
      labels: {app: vllm, role: decode}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args:
            - openai/gpt-oss-20b
            - --enable-prompt-tokens-details
            - --shutdown-timeout=90
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            # The default is localhost, at which no other pod could reach it.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - {name: DO_NOT_TRACK, value: "1"}
            - {name: HF_HUB_DISABLE_TELEMETRY, value: "1"}
          ports: [{name: http, containerPort: 8000}]
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop: {exec: {command: [sleep, "45"]}}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
