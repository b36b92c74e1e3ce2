{{/* What the container that pulls and the one that serves have in common. */}}
{{- define "nearmetal.container" -}}
{{- $image := .Values.image -}}
{{- $repository := required "image.repository is required: push what `make image` builds to a registry, and name it" $image.repository -}}
{{- $version := ternary (printf "@%s" $image.digest) (printf ":%s" ($image.tag | default .Chart.AppVersion)) (not (empty $image.digest)) -}}
{{- $devices := dict -}}
{{- with .Values.kvm.resource }}{{ $_ := set $devices . 1 }}{{ end -}}
{{- if .Values.gpu.enabled }}{{ $_ := set $devices .Values.gpu.resource 1 }}{{ end -}}
image: {{ print $repository $version | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
resources:
  {{- merge (deepCopy (.Values.resources | default dict)) (dict "limits" $devices) | toYaml | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{- define "nearmetal.mounts" -}}
- {name: data, mountPath: /var/lib/nearmetal}
- {name: tmp, mountPath: /tmp}
- {name: config, mountPath: /etc/nearmetal/config, readOnly: true}
{{- if .Values.caConfigMap }}
- {name: ca, mountPath: /etc/nearmetal/ca, readOnly: true}
{{- end }}
{{- end -}}

{{- define "nearmetal.env" -}}
- {name: SSL_CERT_DIR, value: /etc/ssl/certs}
{{- if .Values.caConfigMap }}
- {name: SSL_CERT_FILE, value: /etc/nearmetal/ca/ca.crt}
{{- end }}
{{- end -}}

{{/* One argument of a container. Kubernetes would expand $(NAME) in it. */}}
{{- define "nearmetal.argument" -}}
{{- ternary (toString .) (toJson .) (kindIs "string" .) | replace "$" "$$" | toJson -}}
{{- end -}}
