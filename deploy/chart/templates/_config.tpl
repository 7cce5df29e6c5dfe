{{/* The gateway's file. It refuses what would install and then serve wrongly. */}}
{{- define "laneway.config" -}}
{{- $config := dict }}
{{- /* The gateway reads a key in any case and with hyphens, so the checks below must too. */}}
{{- range $key, $value := .Values.config }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $_ := set $config (lower $key | replace "-" "_") $value }}
  {{- end }}
{{- end }}

{{- if not .Values.image }}
  {{- fail "no image of Laneway is published: build deploy/Dockerfile, push it, and set image=NAME:TAG" }}
{{- end }}
{{- if not $config.backends }}
  {{- fail "config.backends is empty: list at least one, as in docs/configuration.md" }}
{{- end }}
{{- $owned := dict "listen" "listenHost" "workers" "the top-level value `workers`" "shutdown_delay" "drain.delaySeconds" "shutdown_grace" "drain.graceSeconds" "connection_age" "drain.connectionAgeSeconds" }}
{{- range $key, $instead := $owned }}
  {{- if hasKey $config $key }}
    {{- fail (printf "the chart sets config.%s, so that the pod agrees with it: use %s" $key $instead) }}
  {{- end }}
{{- end }}
{{- if regexMatch `(?i)://[^/@"]*:[^/@"]+@|[?&]password=|"(api[_-]key|password|hf_token)":` (toRawJson $config) }}
  {{- fail "config holds a key or password, which would be readable in a ConfigMap: put it in a Secret under `secrets`, and use api_key_env, api_key_file, password_env or PGPASSWORD" }}
{{- end }}
{{- if not (or $config.tenants $config.allow_anonymous ($config.tls | default dict).client_ca) }}
  {{- fail "anyone in the cluster could call the gateway: set config.tenants, or config.allow_anonymous=true if that is meant" }}
{{- end }}

{{- $postgres := contains "://" ($config.state | default "") }}
{{- if and $config.state (not $postgres) }}
  {{- fail "config.state must be a postgresql:// URL: for SQLite, leave it out, and set persistence.enabled to true or to nothing" }}
{{- end }}
{{- if and .Values.persistence.enabled (or $postgres (gt (int .Values.replicas) 1)) }}
  {{- fail "persistence is for one replica's SQLite: turn it off with more replicas, or with PostgreSQL" }}
{{- end }}
{{- if gt (int .Values.replicas) 1 }}
  {{- if not $config.coordination }}
    {{- fail "more than one replica needs config.coordination (a Redis or Valkey URL): without it each would fill every backend and spend every budget alone" }}
  {{- end }}
  {{- if not (or $postgres (eq (toString ($config.jobs | default dict).max_active) "0")) }}
    {{- fail "more than one replica needs a postgresql:// URL in config.state, or a job would exist on one pod only: if you run no jobs, set config.jobs.max_active=0" }}
  {{- end }}
{{- end }}

{{- $lasts := or $postgres (include "laneway.hasClaim" .) }}
{{- if and (gt (int .Values.replicas) 1) (not $postgres) }}
  {{- /* A response that one pod stored would not be found by the next. */}}
  {{- $responses := $config.responses | default dict | deepCopy }}
  {{- if not (hasKey $responses "store") }}
    {{- $_ := set $config "responses" (set $responses "store" false) }}
  {{- end }}
{{- end }}

{{- /* Parentheses, because `helm upgrade --reuse-values` brings no defaults for newer values. */}}
{{- if (.Values.admin).existingSecret }}
  {{- if not $lasts }}
    {{- fail "admin needs a state that outlives a pod, or issued keys, usage and drains would be lost: set persistence.enabled=true for one replica, or a postgresql:// URL in config.state" }}
  {{- end }}
  {{- if regexMatch `(?i)"api[_-]key` (toJson $config.admin) }}
    {{- fail "the admin key comes from admin.existingSecret: take it out of config.admin" }}
  {{- end }}
  {{- $_ := set $config "admin" (merge (dict "api_key_file" "/etc/laneway-admin/key") ($config.admin | default dict)) }}
{{- else if hasKey $config "admin" }}
  {{- fail "config.admin needs a key: put it in a Secret, and set admin.existingSecret" }}
{{- end }}

{{- include "laneway.checkMemory" . }}
{{- if ne (.Values.workers | default 1 | toString) "1" }}
  {{- $_ := set $config "workers" .Values.workers }}
{{- end }}

{{- $host := .Values.listenHost }}
{{- $_ := set $config "listen" (dict "grpc" (print $host ":50051") "http" (print $host ":8080") "admin" (print $host ":9464")) }}
{{- $_ := set $config "state" ($config.state | default "/var/lib/laneway/laneway-state") }}
{{- $_ := set $config "shutdown_delay" (printf "%ds" (int .Values.drain.delaySeconds)) }}
{{- $_ := set $config "shutdown_grace" (printf "%ds" (int .Values.drain.graceSeconds)) }}
{{- $_ := set $config "connection_age" (printf "%ds" (int .Values.drain.connectionAgeSeconds)) }}
{{- toYaml $config }}
{{- end }}

{{/* Not empty if the state is on a claim. It is by default, for one replica without PostgreSQL. */}}
{{- define "laneway.hasClaim" -}}
{{- $wanted := .Values.persistence.enabled }}
{{- if kindIs "invalid" $wanted }}
  {{- $wanted = le (int .Values.replicas) 1 }}
  {{- range $key, $value := .Values.config }}
    {{- if and (eq (lower $key) "state") $value }}
      {{- $wanted = false }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if $wanted }}true{{ end }}
{{- end }}

{{/* Takes the parsed file. Changes with whatever a running gateway refuses to reload. */}}
{{- define "laneway.restartChecksum" -}}
{{- $fixed := pick . "listen" "workers" "state" "coordination" "connection_age" "request_log" "tracing" }}
{{- with .tls }}
  {{- $_ := set $fixed "tls" (list .doors (empty .client_ca)) }}
{{- end }}
{{- toJson $fixed | sha256sum }}
{{- end }}

{{/* Takes the parsed file. */}}
{{- define "laneway.adminScheme" -}}
{{- $tls := .tls | default dict }}
{{- if not (contains "admin" (toString $tls.doors)) }}http
{{- else if $tls.client_ca }}
  {{- fail "the kubelet's probes show no certificate: with config.tls.client_ca, leave admin out of config.tls.doors" }}
{{- else }}https
{{- end }}
{{- end }}

{{/* The bound in docs/operations.md. */}}
{{- define "laneway.stopSeconds" -}}
{{- with .Values.drain }}
{{- add .delaySeconds .graceSeconds 10 }}
{{- end }}
{{- end }}

{{/* Takes the parsed file. */}}
{{- define "laneway.grpcScheme" -}}
{{- if and .tls (contains "grpc" (toString ((.tls).doors | default "grpc"))) }}https{{ else }}http{{ end }}
{{- end }}
