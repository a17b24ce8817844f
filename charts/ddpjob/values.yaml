# `make images` builds both images. Push them to a registry that your cluster can pull from, and name it here.
operator:
  image:
    repository: ddpjob-operator
    tag: ""  # default: the chart's appVersion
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

# For the two images above.
imagePullPolicy: IfNotPresent
# For the operator's pod. A job's pods take theirs from their service account or from `podTemplate`.
imagePullSecrets: []

metrics:
  # Put prometheus.io/scrape and prometheus.io/port on the operator's pod and on every job's pods.
  annotations: true
  # For the Prometheus Operator, whose CRD must be installed.
  podMonitor:
    enabled: false
    interval: 15s
    labels: {}
