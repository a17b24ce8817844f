{{/* A role and its binding to the operator. Takes a dict: chart, name, rules, and namespace ("" for the whole cluster). */}}
{{- define "ddpjob.grant" }}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
{{- range $object := list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "ddpjob.labels" $.chart | nindent 4 }}
{{- if eq $object $kind }}
rules: {{- include $.rules $.chart | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "ddpjob.name" $.chart }}, namespace: {{ $.chart.Release.Namespace | quote }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "ddpjob.rules.jobs" -}}
- apiGroups: [ddpjob.dev]
  resources: [ddpjobs]
  verbs: [list, watch, delete]  # delete: for ttlSecondsAfterFinished
# Some clusters ask for the right to finalizers before an owner reference may block a deletion.
- apiGroups: [ddpjob.dev]
  resources: [ddpjobs/status, ddpjobs/finalizers]
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, delete, patch]  # patch: to stop sidecars, and to end a Kueue group
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]  # to end a queued pod whose node is dead
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create]  # to copy a job's code
- apiGroups: [""]
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: [""]
  resources: [events]
  verbs: [create, list]  # list: to say why a volume is not mounted
- apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io]
  resources: [podgroups]
  verbs: [get, create, patch, delete]
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [get]  # to say why a job waits
{{- end }}

{{- define "ddpjob.rules.tokens" -}}
- apiGroups: [authentication.k8s.io]
  resources: [tokenreviews]
  verbs: [create]
{{- end }}

{{- define "ddpjob.rules.leader" -}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, create, update]
- apiGroups: [""]
  resources: [pods]
  verbs: [list, patch]  # to label the leader
{{- end }}
