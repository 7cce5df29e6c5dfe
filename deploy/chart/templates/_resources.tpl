{{/* Takes a quantity, such as 500m or 2Gi, and gives a plain number. None gives 0. */}}
{{- define "laneway.quantity" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $text := default 0 . | toString }}
{{- $unit := regexFind "[a-zA-Z]*$" $text }}
{{- mulf (trimSuffix $unit $text) (get $units $unit | default 1) }}
{{- end }}

{{/* Refuses a memory limit that leaves a worker less than `workers: auto` would give it. */}}
{{- define "laneway.checkMemory" -}}
{{- $workers := int .Values.workers }}
{{- $neededMi := mul $workers 384 }}
{{- $limitMi := divf (include "laneway.quantity" ((.Values.resources).limits).memory) 1048576 }}
{{- if and (gt $workers 1) $limitMi (lt $limitMi (float64 $neededMi)) }}
  {{- fail (printf "%d workers share the pod's memory: set resources.limits.memory to %dMi or more" $workers $neededMi) }}
{{- end }}
{{- end }}
