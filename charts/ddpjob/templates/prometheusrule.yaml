{{- if .Values.metrics.prometheusRule.enabled }}
{{- $alerts := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $alerts.groups }}
{{- range .rules }}
{{- $_ := set .annotations "runbook_url" (print $.Values.metrics.prometheusRule.runbookUrlPrefix .annotations.runbook_url) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: ddpjob
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "ddpjob.labels" . | nindent 4 }}
    {{- with .Values.metrics.prometheusRule.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec: {{- toYaml $alerts | nindent 2 }}
{{- end }}
