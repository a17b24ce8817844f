{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "ddpjob.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "ddpjob.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "ddpjob.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: rendezvous}]
      from:
        - namespaceSelector: {}
          podSelector:
            matchExpressions: [{key: ddpjob.dev/job, operator: Exists}]
    - ports: [{port: metrics}]
      from: {{ toJson .Values.networkPolicy.metricsFrom }}
{{- range .Values.namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ddpjob-jobs
  namespace: {{ . | quote }}
  labels: {{- include "ddpjob.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchExpressions: [{key: ddpjob.dev/job, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    # Workers meet on ports that differ with every attempt.
    - from:
        - podSelector:
            matchExpressions: [{key: ddpjob.dev/job, operator: Exists}]
    - ports: [{port: metrics}]
      from: {{ toJson $.Values.networkPolicy.metricsFrom }}
{{- end }}
{{- end }}
