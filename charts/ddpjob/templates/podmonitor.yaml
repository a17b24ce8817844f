{{- if .Values.metrics.podMonitor.enabled }}
{{- range $part := list "operator" "jobs" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ddpjob-{{ $part }}
  namespace: {{ $.Release.Namespace }}
  labels:
    {{- include "ddpjob.labels" $ | nindent 4 }}
    {{- with $.Values.metrics.podMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- if eq $part "operator" }}
  selector:
    matchLabels: {{- include "ddpjob.selector" $ | nindent 6 }}
  {{- else }}
  namespaceSelector:
    any: true
  selector:
    matchExpressions:
      - {key: ddpjob.dev/job, operator: Exists}
  {{- end }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $.Values.metrics.podMonitor.interval }}
      {{- if eq $part "operator" }}
      # A job's series name the job's namespace, not the operator's.
      honorLabels: true
      {{- end }}
{{- end }}
{{- end }}
