apiVersion: v1
kind: Service
metadata:
  {{- include "nearmetal.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  sessionAffinity: {{ ternary "ClientIP" "None" .Values.service.sticky }}
  {{- if and .Values.service.sticky (ne .Values.service.type "ClusterIP") }}
  {{- /* Otherwise a client from outside has the address of whichever node it came through. */}}
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- include "nearmetal.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
