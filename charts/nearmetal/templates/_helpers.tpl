{{/* The name of each of the release's objects. */}}
{{- define "nearmetal.name" -}}
{{- $name := ternary .Release.Name (printf "%s-nearmetal" .Release.Name) (contains "nearmetal" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{/* The name of the VM, which is the `model` of requests. */}}
{{- define "nearmetal.vm" -}}
{{- .Values.environment.name | default .Release.Name -}}
{{- end -}}

{{- define "nearmetal.selector" -}}
app.kubernetes.io/name: nearmetal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "nearmetal.labels" -}}
{{ include "nearmetal.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end -}}

{{- define "nearmetal.metadata" -}}
name: {{ include "nearmetal.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "nearmetal.labels" . | nindent 2 }}
{{- end -}}
