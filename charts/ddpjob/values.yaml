# `make images` builds both images. Push them to a registry that your cluster can pull from, and name it here.
operator:
  image:
    repository: ddpjob-operator
    tag: ""  # default: the chart's appVersion
  # One leads, and the others stand by.
  replicas: 2
  # To the API server. A running job's recovery goes first.
  requestsPerSecond: 50
  burst: 100
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# What a job without `image` runs.
trainer:
  image:
    repository: ddpjob-trainer
    tag: ""

# For every job's pods. A job's `env`, `resources` and `podTemplate` come on top.
jobDefaults:
  # Leave jobs without GPUs as they are.
  onlyWithGpus: false
  runtimeClassName: ""  # nvidia
  tolerations: []
  env: {}  # {NCCL_IB_HCA: mlx5, NCCL_DEBUG: WARN}
  limits: {}  # {rdma/ib: 1}

# Leave a pod's user and fsGroup to the cluster. Helm finds OpenShift by itself, unless it renders without a cluster.
openShift: false

# For the operator's and the trainer's image.
imagePullPolicy: IfNotPresent
# For the operator's pod. A job's pods take theirs from their service account or from `podTemplate`.
imagePullSecrets: []

# The namespaces that the operator serves, and the only ones in which it has rights. Empty: all.
namespaces: []

tls:
  # A Secret with tls.crt, tls.key and ca.crt, for the name ddpjob-operator.<release namespace>.svc.
  # Empty: the chart makes one. Give your own if you render the chart without a cluster, as Argo CD does.
  existingSecret: ""

rbac:
  # Let the built-in roles view, edit and admin cover DDPJobs.
  aggregate: true

networkPolicy:
  # Only jobs' pods may call the rendezvous. In `namespaces`, only jobs' pods may call jobs' pods.
  enabled: false
  # Who may scrape metrics, as NetworkPolicy peers. Empty: anyone.
  metricsFrom: []

metrics:
  # Put prometheus.io/scrape and prometheus.io/port on the operator's pod and on every job's pods.
  annotations: true
  # For the Prometheus Operator, whose CRD must be installed.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
  # The alerts of files/alerts.yaml, also for the Prometheus Operator.
  prometheusRule:
    enabled: false
    labels: {}
    # Goes before docs/alerts.md in each alert's runbook_url, as in https://git.example.com/ddpjob/blob/main/
    runbookUrlPrefix: ""
  # files/dashboard.json in a ConfigMap, which Grafana's sidecar finds by its labels.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
    namespace: ""  # default: the release's
