{{- if .Values.metrics.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: ddpjob-dashboard
  namespace: {{ .Values.metrics.dashboard.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "ddpjob.labels" . | nindent 4 }}
    {{- with .Values.metrics.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  ddpjob.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
