{{- if (.Values.networkPolicy).enabled }}
# The kubelet's probes and `kubectl port-forward` come from the pod's node, which no policy stops.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "laneway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "laneway.selector" . | nindent 6 }}
  policyTypes: [Ingress] # So it leaves the way open to backends, stores and the API server.
  ingress:
    - ports: [{port: 50051}, {port: 8080}]
      {{- with .Values.networkPolicy.callersFrom }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- /* With an empty `from`, the rule would let everyone in. */}}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports: [{port: 9464}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
