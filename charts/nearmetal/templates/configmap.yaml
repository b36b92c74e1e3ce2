apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nearmetal.metadata" . | nindent 2 }}
data:
  config.toml: {{ include "nearmetal.config" . | toJson }}
