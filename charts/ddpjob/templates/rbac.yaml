apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "ddpjob.name" . }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
rules:
  - apiGroups: [ddpjob.dev]
    resources: [ddpjobs]
    verbs: [list, watch]
  # Some clusters ask for the right to finalizers before an owner reference may block a deletion.
  - apiGroups: [ddpjob.dev]
    resources: [ddpjobs/status, ddpjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
  # To copy a job's code when it starts.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To know which pod is calling the rendezvous.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "ddpjob.name" . }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "ddpjob.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "ddpjob.name" . }}
    namespace: {{ .Release.Namespace }}
