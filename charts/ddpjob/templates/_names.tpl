{{/* The same in every release: running pods hold the Service's address, and a cluster has one operator. */}}
{{- define "ddpjob.name" -}}
ddpjob-operator
{{- end }}

{{- define "ddpjob.selector" -}}
app.kubernetes.io/name: ddpjob-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ddpjob.labels" -}}
{{ include "ddpjob.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes a list: the chart's context, and an `image` value. */}}
{{- define "ddpjob.image" -}}
{{ (last .).repository }}:{{ (last .).tag | default (first .).Chart.AppVersion }}
{{- end }}
