apiVersion: v1
kind: Service
metadata:
  name: {{ include "laneway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "laneway.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8080, targetPort: http}
---
# The admin port shows metrics without a key, so it stays off the Service that may be made public.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "laneway.name" . }}-admin
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "laneway.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 9464, targetPort: admin}
