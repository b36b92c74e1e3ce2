apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "nearmetal.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ toJson .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "nearmetal.selector" . | nindent 6 }}
