{{- if and (include "laneway.hasClaim" .) (not .Values.persistence.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "laneway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # It holds jobs' results, usage and issued keys.
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size }}}
{{- end }}
