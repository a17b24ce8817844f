apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
{{- include "ddpjob.grant" (dict "chart" . "name" "ddpjob-operator-tokens" "rules" "ddpjob.rules.tokens" "namespace" "") }}
{{- include "ddpjob.grant" (dict "chart" . "name" "ddpjob-operator-leader" "rules" "ddpjob.rules.leader" "namespace" .Release.Namespace) }}
{{- range .Values.namespaces | default (list "") }}
{{- include "ddpjob.grant" (dict "chart" $ "name" "ddpjob-operator" "rules" "ddpjob.rules.jobs" "namespace" .) }}
{{- end }}
{{- if .Values.rbac.aggregate }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ddpjob-view
  labels:
    {{- include "ddpjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [ddpjob.dev]
    resources: [ddpjobs, ddpjobs/status, ddpjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ddpjob-edit
  labels:
    {{- include "ddpjob.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [ddpjob.dev]
    resources: [ddpjobs, ddpjobs/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
