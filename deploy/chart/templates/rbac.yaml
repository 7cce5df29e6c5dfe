{{- $account := include "laneway.serviceAccount" . }}
{{- if and $account (not (.Values.serviceAccount).existingName) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "laneway.labels" . | nindent 4 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
automountServiceAccountToken: false # The gateway's pods ask for it when they need it.
{{- end }}
{{- if ne (toString (.Values.rbac).create) "false" }}
{{- /* Releases of one name in two namespaces may watch the same third one. */}}
{{- $name := print (include "laneway.name" .) "." .Release.Namespace }}
{{- range $namespace, $services := include "laneway.watchedServices" . | fromJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "laneway.labels" $ | nindent 4 }}
rules:
  # A slice's name is generated, so this cannot be narrowed to one Service's.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Among several ports, only the Service says which one a URL means.
  - apiGroups: [""]
    resources: [services]
    resourceNames: {{ toJson $services }}
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "laneway.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
