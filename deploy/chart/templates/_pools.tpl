{{/* Takes a mapping. Gives it as JSON with lower-case keys, since the gateway reads any case. */}}
{{- define "laneway.plainKeys" -}}
{{- $plain := dict }}
{{- range $key, $value := . }}
  {{- $_ := set $plain (lower $key | trim) $value }}
{{- end }}
{{- toJson $plain }}
{{- end }}

{{/* The Services that Kubernetes pools name, as JSON: for each namespace, a list of names. */}}
{{- define "laneway.watchedServices" -}}
{{- $services := dict }}
{{- range (include "laneway.config" . | fromYaml).backends }}
  {{- $backend := include "laneway.plainKeys" . | fromJson }}
  {{- $kind := $backend.pool }}
  {{- if kindIs "map" $kind }}
    {{- $kind = (include "laneway.plainKeys" $kind | fromJson).discovery }}
  {{- end }}
  {{- if eq (toString $kind | trim | lower) "kubernetes" }}
    {{- $address := regexReplaceAll "^.*://" ($backend.url | default "" | trim | lower) "" }}
    {{- $host := regexFind "^[^:/]*" $address | trimSuffix "." }}
    {{- if not (regexMatch `^[a-z0-9-]+(\.[a-z0-9-]+(\.svc(\.[a-z0-9-]+)*)?)?$` $host) }}
      {{- fail (printf "backend %v: in a Kubernetes pool, the host in url is SERVICE.NAMESPACE" $backend.name) }}
    {{- end }}
    {{- $parts := append (splitList "." $host) $.Release.Namespace }}
    {{- $known := get $services (index $parts 1) | default list }}
    {{- $_ := set $services (index $parts 1) (append $known (first $parts) | uniq) }}
  {{- end }}
{{- end }}
{{- toJson $services }}
{{- end }}

{{/* The pods' service account. It is empty if they need none. */}}
{{- define "laneway.serviceAccount" -}}
{{- if (.Values.serviceAccount).existingName }}
  {{- .Values.serviceAccount.existingName }}
{{- else if or (include "laneway.watchedServices" . | fromJson) (.Values.serviceAccount).annotations }}
  {{- include "laneway.name" . }}
{{- end }}
{{- end }}
