{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas must not be above autoscaling.maxReplicas" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "nearmetal.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "nearmetal.name" $ | quote }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: nearmetal_vm_queued_requests}
        target: {type: AverageValue, averageValue: {{ int .queuedRequests | quote }}}
  behavior:
    # Replicas whose slots are all busy may have no queue, so they go one at a time.
    scaleDown:
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
