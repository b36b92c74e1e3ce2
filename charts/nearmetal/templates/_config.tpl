{{/* config.toml. Values are written as JSON, which TOML reads too: toToml would make 64 into 64.0. */}}
{{- define "nearmetal.config" -}}
{{- $name := include "nearmetal.name" . -}}
{{- $service := printf "%s.%s.svc" $name .Release.Namespace -}}
{{- $full := printf "%s.%s" $service .Values.clusterDomain -}}
{{- $hosts := list $name (trimSuffix ".svc" $service) $service $full (printf "%s." $full) -}}
listen = "0.0.0.0:8080"
allowed_hosts = {{ concat $hosts (.Values.config.allowed_hosts | default list) | toJson }}
shutdown_delay = "{{ int .Values.shutdown.delaySeconds }}s"
shutdown_grace = "{{ int .Values.shutdown.graceSeconds }}s"
{{- if .Values.ledgerSecret }}
ledger_grace = "{{ int .Values.shutdown.ledgerSeconds }}s"
{{- end }}
{{- range $key, $value := omit .Values.config "allowed_hosts" }}
{{ $key }} = {{ toJson $value }}
{{- end }}
{{ end -}}
