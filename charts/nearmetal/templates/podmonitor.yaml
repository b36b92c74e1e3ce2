{{- with .Values.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- merge (include "nearmetal.metadata" $ | fromYaml) (dict "labels" .labels) | toYaml | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nearmetal.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      authorization:
        credentials:
          name: {{ required "podMonitor.keySecret is required, as /metrics takes a key: make one with `nearmetal key add NAME --monitor`" .keySecret | quote }}
          key: key
{{- end }}
{{- end }}
