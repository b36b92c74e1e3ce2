# docs/reference/kubernetes.md is the manual. image.repository, environment.reference and keysSecret are required.

image:
  # Where you have pushed what `make image` built.
  repository: ""
  # The chart's appVersion by default. A digest takes its place.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

environment:
  # HOST/REPO@sha256:…, as `nearmetal vm push` prints it.
  reference: ""
  # The `model` of clients' requests. The release's name by default.
  name: ""
  # Arguments of `nearmetal vm set`, such as ["--parallel", "8"].
  flags: []
  # A Secret of type kubernetes.io/dockerconfigjson.
  pullSecret: ""
  plainHttp: false

# A Secret with `keys.json`.
keysSecret: ""
# A Secret with the `url` of a PostgreSQL database. Without one, each pod has a ledger that ends with it.
ledgerSecret: ""
# A ConfigMap with `ca.crt`, which is trusted beside the public authorities.
caConfigMap: ""

# Keys of config.toml. The Service's names are added to allowed_hosts.
config: {}
clusterDomain: cluster.local

replicas: 2
# A replica sizes itself from these limits.
resources:
  limits:
    cpu: 4
    memory: 8Gi

kvm:
  # The device plugin's name for /dev/kvm. With "", guests are emulated.
  resource: devices.kubevirt.io/kvm
  # The number of the nodes' group that may open /dev/kvm, unless anyone may.
  group: null

gpu:
  enabled: false
  resource: nvidia.com/gpu

service:
  type: ClusterIP
  port: 8080
  annotations: {}
  # Whether each client's address keeps to one replica, where its prompts are cached.
  sticky: false

rollingUpdate:
  # The surge needs room for one more replica, with its GPU.
  maxSurge: 1
  maxUnavailable: 0
  # The time for a new replica to pull the environment and start.
  deadlineSeconds: 1800

shutdown:
  # After SIGTERM, the time in which load balancers must stop sending requests.
  delaySeconds: 10
  # After that, the time for the longest answer.
  graceSeconds: 120
  # Last, the time for a PostgreSQL that is away to come back, as a pod's spool is deleted with the pod.
  ledgerSeconds: 86400

disruptionBudget:
  maxUnavailable: 1

# A PodMonitor, for the Prometheus Operator.
podMonitor:
  enabled: false
  # A Secret whose `key` is a key that was made with --monitor.
  keySecret: ""
  labels: {}

# It needs an adapter that serves nearmetal_vm_queued_requests as a custom metric of pods.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean queue of a replica to aim for.
  queuedRequests: 2

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
runtimeClassName: ""
priorityClassName: ""
