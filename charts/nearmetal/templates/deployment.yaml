{{- $environment := .Values.environment -}}
{{- if not (regexMatch "^[^-@\\s][^@\\s]*/[^@\\s]+@sha256:[0-9a-f]{64}$" $environment.reference) -}}
{{- fail (printf "environment.reference must be HOST/REPO@sha256:…, as `nearmetal vm push` prints it, so that all replicas run the same; it is %q" $environment.reference) -}}
{{- end -}}
{{- $keys := required "keysSecret is required, as a gateway on a network takes a key: make keys.json with `nearmetal key add`, and put it in a Secret" .Values.keysSecret -}}
{{- /* The last 30 s are for the errors of requests that are cut off, and for the cached prompts. */ -}}
{{- $grace := add .Values.shutdown.delaySeconds .Values.shutdown.graceSeconds 30 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "nearmetal.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int .Values.rollingUpdate.deadlineSeconds }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ pick .Values.rollingUpdate "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels:
      {{- include "nearmetal.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "nearmetal.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* A gateway reads config.toml only when it starts. */}}
        {{- $own := dict "checksum/config" (include "nearmetal.config" . | sha256sum) "kubectl.kubernetes.io/default-container" "gateway" }}
        {{- merge $own .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $grace (ternary 0 .Values.shutdown.ledgerSeconds (empty .Values.ledgerSecret)) }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        {{- if not (kindIs "invalid" .Values.kvm.group) }}
        supplementalGroups: [{{ int .Values.kvm.group }}]
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: pull
          {{- include "nearmetal.container" . | nindent 10 }}
          command:
            - tini
            - -g
            - --
            - sh
            - -euc
            # Links, as a file that is mounted alone would never see a change of its Secret.
            - |
              name=$1 reference=$2
              shift 2
              mkdir -p "$NEARMETAL_HOME"
              ln -sf /etc/nearmetal/config/config.toml /etc/nearmetal/keys/keys.json "$NEARMETAL_HOME"
              nearmetal vm pull "$reference" --as "$name" --replace {{- if $environment.plainHttp }} --plain-http {{- end }}
              {{- if .Values.gpu.enabled }}
              nearmetal vm set "$name" --device cuda
              {{- end }}
              {{- if $environment.flags }}
              nearmetal vm set "$name" "$@"
              {{- end }}
            - pull
          args:
            {{- range concat (list (include "nearmetal.vm" .) $environment.reference) $environment.flags }}
            - {{ include "nearmetal.argument" . }}
            {{- end }}
          env:
            {{- include "nearmetal.env" . | nindent 12 }}
            {{- if $environment.pullSecret }}
            - {name: DOCKER_CONFIG, value: /etc/nearmetal/registry}
            {{- end }}
          volumeMounts:
            {{- include "nearmetal.mounts" . | nindent 12 }}
            {{- if $environment.pullSecret }}
            - {name: registry, mountPath: /etc/nearmetal/registry, readOnly: true}
            {{- end }}
      containers:
        - name: gateway
          {{- include "nearmetal.container" . | nindent 10 }}
          args: [serve, {{ include "nearmetal.vm" . | quote }}]
          env:
            {{- include "nearmetal.env" . | nindent 12 }}
            {{- with .Values.ledgerSecret }}
            - name: NEARMETAL_LEDGER
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: url}
            {{- end }}
          volumeMounts:
            {{- include "nearmetal.mounts" . | nindent 12 }}
            - {name: keys, mountPath: /etc/nearmetal/keys, readOnly: true}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            {{- /* A container that is restarted keeps its spool. */}}
            terminationGracePeriodSeconds: {{ $grace }}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: {{ include "nearmetal.name" . | quote }}}
        - name: keys
          secret:
            secretName: {{ quote $keys }}
            items: [{key: keys.json, path: keys.json}]
        {{- with $environment.pullSecret }}
        - name: registry
          secret:
            secretName: {{ quote . }}
            items: [{key: .dockerconfigjson, path: config.json}]
        {{- end }}
        {{- with .Values.caConfigMap }}
        - name: ca
          configMap:
            name: {{ quote . }}
            items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "nearmetal.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" "runtimeClassName" "priorityClassName" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
