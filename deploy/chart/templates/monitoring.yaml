{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "laneway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "laneway.selector" . | nindent 6 }}
      app.kubernetes.io/component: admin
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      scheme: {{ include "laneway.config" . | fromYaml | include "laneway.adminScheme" }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if .Values.serviceMonitor.sendsAdminKey }}
      authorization:
        credentials:
          name: {{ required "serviceMonitor.sendsAdminKey needs admin.existingSecret" (.Values.admin).existingSecret | quote }}
          key: {{ .Values.admin.secretKey | default "key" | quote }}
      {{- end }}
      # Otherwise a target label such as tenant or pool would rename the gateway's to exported_*.
      honorLabels: true
      # The rules take a job for one fleet, and a Service's name repeats across namespaces.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ .Release.Namespace }}/{{ include "laneway.name" . }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "laneway.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/prometheus-rules.yml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "laneway.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  laneway.json: |
    {{- .Files.Get "files/grafana-dashboard.json" | nindent 4 }}
{{- end }}
